"""What jobs ask of a source without searching it: what a folder holds, and has a file changed."""

import hashlib
import os
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from skewbox.service.scene.errors import ForbiddenError
from skewbox.service.scene.raster import open_raster
from skewbox.service.scene.sources import documents, s3
from skewbox.service.scene.sources.fetching import refusal
from skewbox.service.scene.sources.files import Files
from skewbox.service.scene.sources.roots import confine
from skewbox.service.scene.sources.source import Source, printable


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
    path = confine(folder.path, None if folder.trusted else folder.roots, folder.name)
    if isinstance(path, str):
        yield from s3.keys_under(path, partial(refusal, folder.name))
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
    with open_raster(source) as dataset:
        files = dataset.inputs
        if isinstance(source.path, Path):
            files.sidecars(source.path.absolute())
            if source.trusted:
                _add_members(dataset.files, files)
        versions = [files.versions[address] for address in sorted(files.versions, key=str)]
    return hashlib.sha256("\n".join(versions).encode()).hexdigest()


def _add_members(names: list[str], files: Files) -> None:
    """GDAL itself opens the members of the operator's own VRT."""
    for path in (Path(name).resolve() for name in names):
        if path not in files.versions and path.is_file():
            files.admit(path, path.name)
            if documents.is_vrt(files.head(path, 1024)):
                with open_raster(Source(path, path.name)) as nested:
                    _add_members(nested.files, files)
