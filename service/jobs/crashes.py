"""Tells an input that kills the server from one that was only there when it died.

A crash is a strike against each input in flight, and any progress clears an input's strikes. From
the second strike the input runs alone, and from the third, only after a wait that grows. A crash
during that wait shows that the server dies without it, and clears it too.
"""

import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

SUSPECT_STRIKES = 2
MAX_LANES = 64
# Stands for the work on the whole job, after its last input.
FINISHING = -1

_FILE_NAME = "in-flight"
_IDLE, WORKING, WAITING = range(3)
_SLOT = struct.Struct("<ii")


class FlightRecorder:
    """What each thread is at. It is never synced: a dead process's writes still reach the disk."""

    def __init__(self, folder: Path) -> None:
        self._file, self._lock = (folder / _FILE_NAME).open("r+b", buffering=0), threading.Lock()

    @staticmethod
    def create(folder: Path) -> None:
        (folder / _FILE_NAME).write_bytes(bytes(MAX_LANES * _SLOT.size))

    def judge(self, strikes: dict[int, int]) -> dict[int, int]:
        """The strikes, given what the last server left behind."""
        strikes, left = dict(strikes), self._file.read().ljust(MAX_LANES * _SLOT.size, b"\0")
        self._write(0, bytes(len(left)))
        for doing, index in _SLOT.iter_unpack(left):
            if doing == WORKING:
                strikes[index] = strikes.get(index, 0) + 1
            elif doing == WAITING:
                strikes.pop(index, None)
        return strikes

    @contextmanager
    def recording(self, lane: int, doing: int, index: int) -> Iterator[None]:
        self._write(lane, _SLOT.pack(doing, index))
        try:
            yield
        finally:
            self._write(lane, _SLOT.pack(_IDLE, 0))

    def close(self) -> None:
        """What follows is no input's fault, even if a thread is still stuck in one."""
        self._write(0, bytes(MAX_LANES * _SLOT.size))
        with self._lock:
            self._file.close()

    def _write(self, lane: int, data: bytes) -> None:
        with self._lock, suppress(OSError):
            if not self._file.closed:
                self._file.seek(lane * _SLOT.size)
                self._file.write(data)
