"""Turns the files, folders and globs that a user named into a list of images."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path, PurePosixPath

from pydantic import BaseModel

from skewbox.service.core.addresses import confine, is_url, printable, shown
from skewbox.service.core.errors import ForbiddenError, MissingError, TooLargeError
from skewbox.service.io import fetching, sandbox
from skewbox.service.io.dataset import open_dataset
from skewbox.service.io.fetching import refusal
from skewbox.service.io.files import Files, split_sidecar
from skewbox.service.io.sources import IMAGE_SUFFIXES, Source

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


class Skipped(BaseModel):
    name: str
    reason: str


def is_folder(source: Source) -> bool:
    """A local folder, or an S3 prefix: one that ends in a slash, or has keys below it."""
    if isinstance(source.path, Path):
        return source.path.is_dir()
    if not source.path.startswith("s3:"):
        return False
    try:
        return source.path.endswith("/") or next(list_folder(source), None) is not None
    except ForbiddenError:
        # A bucket may allow reading and not listing.
        return False


def list_folder(folder: Source) -> Iterator[str]:
    """The path of each file at any depth, from the folder. Links to folders are not followed."""
    path = confine(folder.path, folder.confined_to, folder.name)
    if isinstance(path, str):
        yield from fetching.keys_under(path, partial(refusal, folder.name))
        return

    def refuse(error: OSError) -> None:
        raise ForbiddenError(f"a folder in {folder.name} cannot be listed: {error.strerror}")

    for parent, folders, names in os.walk(path, onerror=refuse):
        folders.sort()
        yield from (Path(parent, name).relative_to(path).as_posix() for name in sorted(names))


def source_in(folder: Source, name: str) -> Source:
    """One of `list_folder`'s names. If it leads outside the roots, opening it is refused."""
    path = f"{str(folder.path).rstrip('/')}/{name}"
    return replace(folder, path=path, name=f"{folder.name.rstrip('/')}/{printable(name)}")


def fingerprint(source: Source) -> str:
    """Differs once the image, a sidecar or a VRT's member has another size, time or ETag."""
    with open_dataset(source) as dataset:
        files = dataset.inputs
        if isinstance(source.path, Path):
            files.sidecars(source.path.absolute())
            if source.kind == "operator":
                _add_members(dataset.files, files)
        return files.fingerprint


def _add_members(names: list[str], files: Files) -> None:
    """Adds the members of the operator's own VRT, which GDAL opens by itself."""
    for path in (Path(name).resolve() for name in names):
        if path not in files.versions and path.is_file():
            files.admit(path, path.name)
            if sandbox.is_vrt(files.head(path, 1024)):
                with open_dataset(Source(path, path.name)) as nested:
                    _add_members(nested.files, files)


@dataclass(frozen=True)
class InputImage:
    source: Source
    # Its path from the folder or glob that it was found in, or else its own name.
    relative: PurePosixPath
    # Why what was named leads to no image.
    error: str | None = None


@dataclass
class Expansion:
    images: list[InputImage] = field(default_factory=list)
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
            expansion.images.append(InputImage(source, PurePosixPath(relative)))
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
            missing = Source(Path(), shown(text), "requested")
            expansion.images.append(InputImage(missing, PurePosixPath(), str(error)))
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
