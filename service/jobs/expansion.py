"""Turns the files, folders and globs that a user named into a list of images."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from skewbox.service.jobs.records import Skipped
from skewbox.service.scene.errors import MissingError, TooLargeError
from skewbox.service.scene.sources.listing import is_folder, list_folder, source_in
from skewbox.service.scene.sources.sidecars import split_sidecar
from skewbox.service.scene.sources.source import Source, is_url, shown

IMAGE_SUFFIXES = {
    *(".tif", ".tiff", ".jp2", ".j2k", ".ntf", ".nitf"),
    *(".png", ".jpg", ".jpeg", ".webp", ".bmp"),
}
_WILDCARD = re.compile(r"[*?[]")
# By a file's stem, as Planet, Maxar, Airbus and Sentinel products name them.
_COMPANIONS = {
    "a mask": re.compile(r"^msk_|(^|[-_. ])(udm2?|masks?|msk|qa_pixel)(_clip)?$", re.IGNORECASE),
    "a preview": re.compile(
        r"^(preview|icon)_|(^|[-_. ])(browse|preview|quick-?look|thumb|thumbnail|pvi)$",
        re.IGNORECASE,
    ),
}
# A product holds several files for each image, but a listing must end somewhere.
_FILES_AN_INPUT = 10


@dataclass(frozen=True)
class Image:
    source: Source
    # From the folder or glob that it was found in. Of a file that was named, its own name.
    relative: PurePosixPath
    # Why what was named leads to no image.
    error: str | None = None


@dataclass
class Expansion:
    images: list[Image] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    # Whether a folder or glob was among what was named.
    listed: bool = False


def expand(
    texts: Iterable[str], source_of: Callable[[str], Source], limit: int | None
) -> Expansion:
    expansion, seen = Expansion(), set()

    def add(source: Source, relative: str, reason: str | None) -> None:
        if reason:
            expansion.skipped.append(Skipped(name=source.name, reason=reason))
        else:
            seen.add(source.path)
            expansion.images.append(Image(source, PurePosixPath(relative)))
        count = len(expansion.images)
        if limit and max(count, len(expansion.skipped) / _FILES_AN_INPUT) > limit:
            raise TooLargeError(
                f"the job has over {limit:,} inputs; split it, or raise SKEWBOX_MAX_JOB_INPUTS"
            )

    for text in texts:
        try:
            source, pattern = _resolve(text, source_of)
            if pattern is None:
                add(source, _file_name(source), None)
                continue
            expansion.listed, found = True, False
            for name in _matches(source, pattern):
                reason, member = _why_skipped(name, pattern), source_in(source, name)
                found = found or not reason
                add(member, name, reason or ("already an input" if member.path in seen else None))
            if not found:
                raise MissingError(f"{shown(text)} holds no images; name a file itself to try it")
        except MissingError as error:
            missing = Source(Path(), shown(text), trusted=False)
            expansion.images.append(Image(missing, PurePosixPath(), str(error)))
    return expansion


def distinct(names: Iterable[str]) -> Iterator[str]:
    """Results tell inputs apart by name."""
    uses: Counter[str] = Counter()
    for base in names:
        name = base
        while uses[name]:
            uses[base] += 1
            name = f"{base} ({uses[base]})"
        uses[name] += 1
        yield name


def _resolve(text: str, source_of: Callable[[str], Source]) -> tuple[Source, str | None]:
    """A file, or a folder and the glob to match in it. A name that exists is never a glob."""
    wildcard = _WILDCARD.search(text)
    if is_url(text) and not text.lower().startswith("s3:"):
        return source_of(text), None
    try:
        source = source_of(text)
        local = isinstance(source.path, Path)
        if not wildcard or (os.path.lexists(source.path) if local else not set("*?") & set(text)):
            # Asking S3 about each named image would take a request apiece.
            named = not local and PurePosixPath(text).suffix.lower() in IMAGE_SUFFIXES
            return source, "**" if (not named or text.endswith("/")) and is_folder(source) else None
    except MissingError:
        if not wildcard:
            raise
    assert wildcard
    start = text.rfind("/", 0, wildcard.start()) + 1
    folder = source_of(text[:start] or ".")
    if isinstance(folder.path, Path) and not folder.path.is_dir():
        raise MissingError(f"{folder.name} is not a folder")
    return folder, text[start:]


def _matches(folder: Source, pattern: str) -> Iterable[str]:
    if pattern == "**":
        return list_folder(folder)
    if isinstance(folder.path, Path) and "/" not in pattern:
        # There is no need to walk the folders below.
        names: Iterable[str] = sorted(next(os.walk(folder.path), ("", [], []))[2])
    else:
        names = list_folder(folder)
    steps = re.sub(r"(\*\*/)+", "**/", pattern).split("/")
    return (name for name in names if _fits(name.split("/"), steps))


def _fits(parts: list[str], steps: list[str]) -> bool:
    reached = {0}
    for step in steps:
        if step == "**":
            reached = set(range(min(reached, default=len(parts) + 1), len(parts) + 1))
        else:
            reached = {i + 1 for i in reached if i < len(parts) and fnmatchcase(parts[i], step)}
    return len(parts) in reached


def _why_skipped(name: str, pattern: str) -> str | None:
    """A glob that spells out a suffix, or a word such as mask, gets those files."""
    path, asked = PurePosixPath(name), PurePosixPath(pattern)
    if any(part.startswith(".") or part == "__MACOSX" for part in path.parts):
        return "hidden"
    if split_sidecar(path.name):
        return "a sidecar"
    if path.suffix.lower() not in IMAGE_SUFFIXES and not (path.suffix == asked.suffix != ""):
        return "a VRT, which may repeat other inputs" if path.suffix == ".vrt" else "not an image"
    for kind, named in _COMPANIONS.items():
        if named.search(path.stem) and not named.search(asked.stem.strip("*")):
            return kind
    return None


def _file_name(source: Source) -> str:
    if isinstance(source.path, Path):
        return source.path.name
    return shown(source.path).rpartition("/")[2]
