"""The record of the files that `skewbox detect` wrote, by which it skips and replaces them."""

import hashlib
import json
import os
import threading
from collections import defaultdict
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from skewbox.service.batch.inputs import fingerprint
from skewbox.service.core.addresses import shown
from skewbox.service.io.sources import Source

_VERSION = 1


@dataclass(frozen=True)
class Written:
    """What a later run needs of an answer that it skips."""

    # Stands for the image and the recipe. It is empty if the answer must be made afresh.
    key: str = ""
    counts: dict[str, int] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


class Manifest:
    def __init__(self, data_dir: Path, folder: Path) -> None:
        """Loads the record of an output folder."""
        name = hashlib.sha256(os.fsencode(folder.resolve())).hexdigest()[:32]
        self._path = data_dir / "receipts" / f"{name}.v{_VERSION}.jsonl"
        self._folder, self._lock = folder, threading.Lock()
        # By file, and then by its size and time.
        self._known: dict[str, dict[tuple[int, ...], Written]] = defaultdict(dict)
        # Why the record cannot be kept.
        self.fault: OSError | None = None
        with suppress(OSError):
            for line in self._path.read_bytes().splitlines():
                # A run that was killed may have left half a line.
                with suppress(ValueError, TypeError):
                    for target, entry in json.loads(line).items():
                        key, *stamp = entry.pop("made")
                        self._known[target][tuple(stamp)] = Written(key, **entry)

    def written(self, target: Path) -> Written | None:
        """Returns a file's record if skewbox wrote it, and it is still as it was written."""
        known = self._known.get(os.path.relpath(target, self._folder))
        return known.get(_stamp(target)) if known and target.is_file() else None

    def add(self, target: Path, written: Written, content: Path) -> None:
        """Records `content`, before it is renamed to `target`, so that no crash comes between."""
        entry = asdict(written)
        entry["made"] = [entry.pop("key"), *_stamp(content)]
        line = json.dumps({os.path.relpath(target, self._folder): entry})
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._lock, self._path.open("a") as file:
                file.write(f"\n{line}")
        except OSError as error:
            self.fault = error


def answer_key(source: Source, recipe: tuple[str, ...]) -> str:
    """Makes a digest of an image, and of the `recipe`: all else that decides its answer."""
    place = source.path.resolve() if isinstance(source.path, Path) else shown(source.path)
    parts = *recipe, str(place), fingerprint(source)
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns
