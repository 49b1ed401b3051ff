"""The files that `skewbox detect` writes, and the manifest by which a second run skips them."""

import hashlib
import json
import os
import sys
import threading
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path, PurePosixPath
from typing import Any

from skewbox.model.files import replacing
from skewbox.service.batch.inputs import Expansion, InputImage, fingerprint
from skewbox.service.core.addresses import shown
from skewbox.service.core.errors import OptionError
from skewbox.service.io.sources import Source
from skewbox.service.writers import FORMATS, check_format, format_of

_VERSION = 1


@dataclass(frozen=True)
class Outputs:
    # The folder that takes a file for each image, and those files.
    folder: Path | None
    targets: dict[InputImage, Path]
    # Otherwise. None is standard output.
    file: Path | None
    # Whether that one file is for several images, and so names each object's.
    combined: bool
    preview: Path | None


def choose_format(output: str | None, asked: str | None) -> str:
    implied = None if output is None or _is_folder(output) else format_of(output)
    if asked and implied not in (None, asked) and not str(output).endswith((".json", ".txt")):
        raise OptionError(f"-o {output} names a {implied} file, but --format is {asked}")
    name = asked or implied or ("dota" if str(output).endswith(".zip") else "geojson")
    check_format(name, None)
    return name


def plan_outputs(
    found: Expansion, output: str | None, name: str, *, mosaic: bool, preview: Path | None
) -> Outputs:
    images, kind = [image for image in found.images if not image.error], FORMATS[name]
    several = len(found.images) > 1
    if preview is not None:
        from skewbox.service.writers.preview import check_preview

        if several:
            raise OptionError("--preview draws one image; name only one")
        for image in images:
            check_preview(image.source, preview)
    if output is not None and _is_folder(output):
        names = _names(images, kind.suffix)
        targets = {image: Path(output, names[image]) for image in images}
        return Outputs(Path(output), targets, None, False, preview)

    combined = several or found.listed
    if output is None:
        if several and not mosaic:
            raise OptionError("several images need a place for their answers: add -o FOLDER")
        media_type = kind.job_media_type if combined else kind.media_type
        if sys.stdout.isatty() and not (media_type.startswith("text/") or "json" in media_type):
            raise OptionError(f"{name} is not text; add -o FILE, or redirect the output")
    elif combined and kind.zips_jobs:
        if not output.lower().endswith(kind.job_suffix):
            raise OptionError(f"-o {output}: {name} for several images needs a folder or a .zip")
    elif format_of(output) is None:
        others = ", ".join(known.suffix for known in list(FORMATS.values())[1:])
        raise OptionError(
            f"-o {output}: name a .geojson file (or {others}), or end a folder's name with /"
        )
    return Outputs(None, {}, None if output is None else Path(output), combined, preview)


def write(pieces: Iterable[bytes], target: Path | None) -> None:
    if target is None:
        sys.stdout.buffer.writelines(pieces)
        sys.stdout.flush()
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    with replacing(target) as path, path.open("wb") as file:
        file.writelines(pieces)


def _is_folder(output: str) -> bool:
    return output.endswith(("/", os.sep)) or Path(output).is_dir() or not Path(output).suffix


def _names(images: list[InputImage], suffix: str) -> dict[InputImage, str]:
    """Where two would be equal, they gain the folders that differ, and then their own suffixes."""
    paths = {image: _inside(image.relative.parts) for image in images}
    names = {image: str(path.parent / (path.stem + suffix)) for image, path in paths.items()}
    for group in _clashes(names):
        places = [_place(image) for image in group]
        levels = zip(*(place[:-1] for place in places), strict=False)
        shared = len(list(takewhile(lambda level: len(set(level)) == 1, levels)))
        for image, place in zip(group, places, strict=True):
            paths[image] = path = _inside(place[shared:])
            names[image] = str(path.parent / (path.stem + suffix))
    for group in _clashes(names):
        names |= {image: f"{paths[image]}{suffix}" for image in group}
    for group in _clashes(names):
        raise OptionError(
            f"{len(group)} images would be written to {names[group[0]]}; run them separately"
        )
    return names


def _clashes(names: dict[InputImage, str]) -> list[list[InputImage]]:
    groups = defaultdict(list)
    for image, name in names.items():
        groups[name.casefold()].append(image)
    return [group for group in groups.values() if len(group) > 1]


def _place(image: InputImage) -> tuple[str, ...]:
    path = image.source.path
    return path.absolute().parts if isinstance(path, Path) else tuple(shown(path).split("/"))


def _inside(parts: Iterable[str]) -> PurePosixPath:
    """Makes a path that stays inside its folder, since a bucket's keys may hold anything."""
    return PurePosixPath(*(part for part in parts if part.strip("./\\")))


class ResumeManifest:
    def __init__(self, data_dir: Path, folder: Path, recipe: tuple[str, ...]) -> None:
        """Loads a folder's manifest.

        `recipe` is all that decides an answer, other than the image.
        """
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
        """Returns the counts of a result that is up to date, and still as it was written."""
        entry = self._known.get(str(target.relative_to(self._folder)))
        if entry and target.is_file() and entry["made"] == _made(target, key):
            return entry["counts"]
        return None

    def add(self, target: Path, key: str, counts: dict[str, int]) -> None:
        entry = {"made": _made(target, key), "counts": counts}
        line = json.dumps({str(target.relative_to(self._folder)): entry})
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._lock, self._path.open("a") as file:
                file.write(f"\n{line}")
        except OSError as error:
            self.fault = error


def _made(target: Path, key: str) -> list[object]:
    status = target.stat()
    return [key, status.st_size, status.st_mtime_ns]
