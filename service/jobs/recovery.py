"""Tells an input that kills the server from one that was only there when it died.

A crash is a strike against each input in flight, and any progress clears an input's strikes. From
the second strike the input runs alone, and from the third, only after a wait that grows. A crash
during that wait shows that the server dies without it, and clears it too.
"""

import heapq
import struct
import threading
import time
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from skewbox.service.jobs.records import Entry

SUSPECT_STRIKES = 2
MAX_THREADS = 64
# Stands for the work on the whole job, after its last input.
FINISHING = -1

_FILE_NAME = "in-flight"
_IDLE, WORKING, WAITING = range(3)
_SLOT = struct.Struct("<ii")


class InFlightLog:
    """What each thread is at. It is never synced: a dead process's writes still reach the disk."""

    def __init__(self, folder: Path) -> None:
        self._file, self._lock = (folder / _FILE_NAME).open("r+b", buffering=0), threading.Lock()

    @staticmethod
    def create(folder: Path) -> None:
        (folder / _FILE_NAME).write_bytes(bytes(MAX_THREADS * _SLOT.size))

    def judge(self, strikes: dict[int, int]) -> dict[int, int]:
        """The strikes, given what the last server left behind."""
        strikes, left = dict(strikes), self._file.read().ljust(MAX_THREADS * _SLOT.size, b"\0")
        self._write(0, bytes(len(left)))
        for doing, index in _SLOT.iter_unpack(left):
            if doing == WORKING:
                strikes[index] = strikes.get(index, 0) + 1
            elif doing == WAITING:
                strikes.pop(index, None)
        return strikes

    @contextmanager
    def recording(self, slot: int, doing: int, index: int) -> Iterator[None]:
        self._write(slot, _SLOT.pack(doing, index))
        try:
            yield
        finally:
            self._write(slot, _SLOT.pack(_IDLE, 0))

    def close(self) -> None:
        """What follows is no input's fault, even if a thread is still stuck in one."""
        self._write(0, bytes(MAX_THREADS * _SLOT.size))
        with self._lock:
            self._file.close()

    def _write(self, slot: int, data: bytes) -> None:
        with self._lock, suppress(OSError):
            if not self._file.closed:
                self._file.seek(slot * _SLOT.size)
                self._file.write(data)


class InputQueue:
    """A job's inputs in order. Suspects go first, each alone until it has made progress."""

    def __init__(self, entries: list[Entry], suspects: Collection[int]) -> None:
        self._ready = deque(entry for entry in entries if entry.index not in suspects)
        self._suspects = deque(entry for entry in entries if entry.index in suspects)
        self._delayed: list[tuple[float, int, bool, Entry]] = []
        self._busy, self._open, self._changed = 0, True, threading.Condition()
        self.isolated: int | None = None

    @property
    def isolating(self) -> bool:
        return self.isolated is not None or bool(self._suspects and not self._busy)

    @property
    def idle(self) -> bool:
        return not (self._busy or self._ready or self._suspects)

    def take(self) -> Entry | None:
        """Takes the next input, and blocks until there is one. It returns None once closed."""
        with self._changed:
            while self._open:
                if entry := self._next():
                    self._busy += 1
                    return entry
                self._changed.wait(0.2)
        return None

    def release(self) -> None:
        """Follows each `take`."""
        with self._changed:
            self._busy -= 1

    def retry(self, entry: Entry, seconds: float, *, last: bool = False) -> None:
        """Queues an input again after `seconds`, at the front or at the back."""
        with self._changed:
            heapq.heappush(self._delayed, (time.monotonic() + seconds, entry.index, last, entry))
        self.clear_suspicion([entry.index])

    def suspect(self, entry: Entry) -> None:
        with self._changed:
            self._suspects.append(entry)

    def clear_suspicion(self, indices: Collection[int]) -> None:
        with self._changed:
            if self.isolated in indices:
                self.isolated = None
                self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._open = False
            self._changed.notify_all()

    def _next(self) -> Entry | None:
        if self.isolated is not None or (self._suspects and self._busy):
            return None
        if self._suspects:
            self.isolated = self._suspects[0].index
            return self._suspects.popleft()
        while self._delayed and self._delayed[0][0] <= time.monotonic():
            _, _, last, entry = heapq.heappop(self._delayed)
            if not last:
                return entry
            self._ready.append(entry)
        return self._ready.popleft() if self._ready else None
