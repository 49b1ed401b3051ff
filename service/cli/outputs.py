"""Where `skewbox detect` writes each answer."""

import os
import sys
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path, PurePosixPath

from skewbox.model.files import replacing
from skewbox.service.jobs.expansion import Expansion, Image
from skewbox.service.scene.errors import OptionError
from skewbox.service.scene.formats import FORMATS, check_format, format_of
from skewbox.service.scene.sources.source import shown


@dataclass(frozen=True)
class Outputs:
    # For a file an image, and those files.
    folder: Path | None
    targets: dict[Image, Path]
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
        from skewbox.service.scene.preview import check_preview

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


def _names(images: list[Image], suffix: str) -> dict[Image, str]:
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


def _clashes(names: dict[Image, str]) -> list[list[Image]]:
    groups = defaultdict(list)
    for image, name in names.items():
        groups[name.casefold()].append(image)
    return [group for group in groups.values() if len(group) > 1]


def _place(image: Image) -> tuple[str, ...]:
    path = image.source.path
    return path.absolute().parts if isinstance(path, Path) else tuple(shown(path).split("/"))


def _inside(parts: Iterable[str]) -> PurePosixPath:
    """A bucket's keys may hold anything."""
    return PurePosixPath(*(part for part in parts if part.strip("./\\")))
