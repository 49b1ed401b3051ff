"""Remembers what each file in an output folder was made from, so that a second run can skip it.

They are kept in the data folder, since the output folder is for answers alone.
"""

import hashlib
import json
import os
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from skewbox.service.scene.sources.listing import fingerprint
from skewbox.service.scene.sources.source import Source, shown

_VERSION = 1


class Receipts:
    def __init__(self, data_dir: Path, folder: Path, recipe: tuple[str, ...]) -> None:
        """`recipe` is all that decides an answer, other than the image."""
        name = hashlib.sha256(os.fsencode(folder.resolve())).hexdigest()[:32]
        self._path = data_dir / "receipts" / f"{name}.v{_VERSION}.jsonl"
        self._folder, self._recipe, self._lock = folder, recipe, threading.Lock()
        self._known: dict[str, Any] = {}
        # Why they cannot be kept.
        self.fault: OSError | None = None
        with suppress(OSError):
            for line in self._path.read_bytes().splitlines():
                # A run that was killed may have left half a line.
                with suppress(ValueError, TypeError):
                    self._known.update(json.loads(line))

    def key(self, source: Source) -> str:
        place = source.path.resolve() if isinstance(source.path, Path) else shown(source.path)
        parts = *self._recipe, str(place), fingerprint(source)
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()

    def counts(self, target: Path, key: str) -> dict[str, int] | None:
        """Of an answer that is up to date, and still as it was written."""
        receipt = self._known.get(str(target.relative_to(self._folder)))
        if receipt and target.is_file() and receipt["made"] == _made(target, key):
            return receipt["counts"]
        return None

    def add(self, target: Path, key: str, counts: dict[str, int]) -> None:
        receipt = {"made": _made(target, key), "counts": counts}
        line = json.dumps({str(target.relative_to(self._folder)): receipt})
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._lock, self._path.open("a") as file:
                file.write(f"\n{line}")
        except OSError as error:
            self.fault = error


def _made(target: Path, key: str) -> list[object]:
    status = target.stat()
    return [key, status.st_size, status.st_mtime_ns]
