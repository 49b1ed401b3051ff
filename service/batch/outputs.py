"""The files that `skewbox detect` writes."""

import os
import sys
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path, PurePosixPath

from skewbox.model.files import replacing
from skewbox.service.batch.inputs import Expansion, InputImage
from skewbox.service.batch.manifest import Manifest, Written
from skewbox.service.core.addresses import shown
from skewbox.service.core.errors import NoRoomError, OptionError
from skewbox.service.writers import FORMATS, check_format, format_of
from skewbox.service.writers.geopackage import LAYER, layers, replace_layer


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


class OutputFiles:
    """Writes a run's files, and replaces none that skewbox did not write unless `overwrite`."""

    def __init__(self, outputs: Outputs, data_dir: Path, *, overwrite: bool) -> None:
        """Raises at once if a file is in the way."""
        single = [path for path in (outputs.file, outputs.preview) if path]
        self._manifests = {path: Manifest(data_dir, path.parent) for path in single}
        if outputs.folder:
            shared = Manifest(data_dir, outputs.folder)
            self._manifests |= dict.fromkeys(outputs.targets.values(), shared)
        self._overwrite = overwrite
        self._check(*self._manifests)

    @property
    def fault(self) -> OSError | None:
        """Why what was written could not be recorded."""
        return next((own.fault for own in self._manifests.values() if own.fault), None)

    def written(self, target: Path) -> Written | None:
        return self._manifests[target].written(target)

    def write(self, pieces: Iterable[bytes], target: Path | None, written: Written) -> None:
        if target is None:
            sys.stdout.buffer.writelines(pieces)
            sys.stdout.flush()
            return
        # It may have been edited during the search.
        self._check(target)
        try:
            if layers(target) - {LAYER}:
                replace_layer(pieces, target)
                self._manifests[target].add(target, written, target)
                return
            target.parent.mkdir(parents=True, exist_ok=True)
            with replacing(target) as partial:
                with partial.open("wb") as file:
                    file.writelines(pieces)
                self._manifests[target].add(target, written, partial)
        except OSError as error:
            raise NoRoomError(f"{target} cannot be written: {error.strerror or error}") from None

    def _check(self, *targets: Path) -> None:
        if not self._overwrite and (taken := list(filter(self._is_in_the_way, targets))):
            more = f", and so were {len(taken) - 1} more" if len(taken) > 1 else ""
            raise OptionError(
                f"{taken[0]} was written or edited outside skewbox{more}; choose another name, or "
                "add --overwrite"
            )

    def _is_in_the_way(self, target: Path) -> bool:
        if not (target.is_file() and target.stat().st_size) or self.written(target):
            return False
        names = layers(target)
        return not names or LAYER in names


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
