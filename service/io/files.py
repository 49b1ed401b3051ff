"""The local and remote files of one source, its sidecars among them, each checked before use."""

import functools
import hashlib
import os
import re
import stat
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import IO, cast

from skewbox.service.core.addresses import Address, confine, printable, shown
from skewbox.service.core.errors import (
    ChangedError,
    ForbiddenError,
    MissingError,
    TooLargeError,
    UnusableImageError,
)
from skewbox.service.core.limits import current_supervisor
from skewbox.service.io.remote import Remote, RemoteFile
from skewbox.service.io.sources import Source

# Each kind of sidecar, as the ending that GDAL knows it by.
WORLD, PRJ, RPB, RPC_TEXT, AUX = ".wld", ".prj", ".RPB", "_RPC.TXT", ".aux.xml"
OVERVIEWS, MASK, VENDOR = ".ovr", ".msk", ".IMD"

_WORLD_ENDINGS = {
    ".tif": "tfw tifw tiffw",
    ".tiff": "tfw tifw tiffw",
    ".jpg": "jgw jpw jpgw jpegw",
    ".jpeg": "jgw jpw jpgw jpegw",
    ".png": "pgw pngw",
    ".bmp": "bpw bmpw",
    ".jp2": "j2w jp2w",
    ".webp": "wpw webpw",
    ".ntf": "nfw",
    ".nitf": "nfw",
}
_ANY_WORLD = "|".join(" ".join(["wld", *_WORLD_ENDINGS.values()]).split())
_SIDECAR = re.compile(
    rf"(.+?)(\.({_ANY_WORLD})|\.prj|\.rpb|[._]rpc\.txt|\.aux\.xml|\.ovr|\.msk|\.imd)",
    re.IGNORECASE | re.DOTALL | re.ASCII,
)
_KINDS = {".rpb": RPB, "_rpc.txt": RPC_TEXT, ".rpc.txt": RPC_TEXT, ".imd": VENDOR}
# A folder's time is too coarse to show a change that follows another closely.
_SETTLED_NANOSECONDS = 2e9

MAX_TEXT_BYTES = 16 << 20


def split_sidecar(name: str) -> tuple[str, str] | None:
    """The lower-case name or stem of the image that a sidecar belongs to, and its kind."""
    if not (match := _SIDECAR.fullmatch(name)):
        return None
    ending = match[2].lower()
    return match[1].lower(), WORLD if match[3] else _KINDS.get(ending, ending)


def sidecars_beside(image: Path) -> dict[str, Path]:
    """Finds the sidecars in an image's folder, by kind."""
    if not os.access(image.parent, os.R_OK):
        return {}
    changed = image.parent.stat().st_mtime_ns
    settled = time.time_ns() - changed > _SETTLED_NANOSECONDS
    index = (_index if settled else _index.__wrapped__)(image.parent, changed)
    # Another image may share the stem: a.jgw places the preview a.jpg, and not a.tif.
    worlds = ["wld", *_WORLD_ENDINGS.get(image.suffix.lower(), "").split()]
    found = [
        (kind, name)
        for kind, name in index.get(image.stem.lower(), ())
        if kind not in (AUX, OVERVIEWS, MASK)
        and (kind != WORLD or name.rpartition(".")[2].lower() in worlds)
    ]
    found += index.get(image.name.lower(), ())
    # The last of a kind wins.
    found.sort(key=lambda item: (item[1].startswith(image.stem), not item[1].endswith(WORLD)))
    return {kind: image.with_name(name) for kind, name in found}


def likely_sidecars(url: str) -> list[tuple[str, str]]:
    """Kinds and URLs to try, as a server cannot be listed. A signature covers only one file."""
    stem, dot, suffix = url.rpartition(".")
    if "?" in url or "/" in suffix:
        return []
    worlds = [f".{end}" for end in _WORLD_ENDINGS.get(dot + suffix.lower(), "").split()[:1]]
    endings = [(WORLD, ending) for ending in (*worlds, WORLD)] + [(PRJ, PRJ)]
    if suffix.isupper():
        endings = [(kind, case(end)) for kind, end in endings for case in (str.upper, str.lower)]
    endings += [(kind, end) for kind in (RPB, RPC_TEXT) for end in (kind, kind.lower())]
    return [(AUX, url + AUX), *((kind, stem + ending) for kind, ending in endings)]


@functools.lru_cache(maxsize=16)
def _index(folder: Path, changed: int) -> dict[str, list[tuple[str, str]]]:
    """Lists a folder's sidecars once, and not again for each of its images."""
    index = defaultdict(list)
    for name in sorted(os.listdir(folder)):  # noqa: PTH208 - much faster than making paths.
        if parts := split_sidecar(name):
            index[parts[0]].append((parts[1], name))
    return index


class Files:
    """What one source reads. It remembers each file's version."""

    def __init__(self, source: Source) -> None:
        self.source, self.supervisor = source, current_supervisor()
        self.roots = source.confined_to
        self.remote = Remote(self.roots, source.limits.retry_seconds, self.supervisor.proceed)
        self.versions: dict[Address, str] = {}

    def admit(self, address: Address, name: str) -> Address:
        """The address of a file that exists and may be read."""
        address = confine(address, self.roots, name)
        if isinstance(address, str):
            self.versions[address] = self.remote.describe(address)[1]
        elif (version := _version(address)) is None:
            raise MissingError(f"{name} is not a file")
        elif not os.access(address, os.R_OK):
            raise ForbiddenError(f"{name} cannot be read; check its permissions")
        else:
            self.versions.setdefault(address, version)
        return address

    def open(self, address: Address) -> IO[bytes]:
        if isinstance(address, Path):
            return address.open("rb")
        return cast(IO[bytes], RemoteFile(self.remote, address))

    def head(self, address: Address, count: int) -> bytes:
        if isinstance(address, str):
            return self.remote.read(address, 0, count)
        with address.open("rb") as file:
            return file.read(count)

    def text(self, address: Address, name: str) -> bytes:
        if len(data := self.head(address, MAX_TEXT_BYTES + 1)) > MAX_TEXT_BYTES:
            raise TooLargeError(
                f"{name} is over {MAX_TEXT_BYTES >> 20} MiB, too large for its kind"
            )
        return data.removeprefix(b"\xef\xbb\xbf")

    def sidecars(self, image: Address) -> dict[str, tuple[Address, str]]:
        """Finds an image's sidecars by kind: each one's address, and what to call it."""
        if isinstance(image, str):
            return self._probe(image)
        if self.source.kind == "upload":
            found = {kind: (Path(f"{image}{kind}"), name) for kind, name in self.source.sidecars}
        else:
            paths = sidecars_beside(image)
            found = {kind: (path, printable(path.name)) for kind, path in paths.items()}
        return {
            kind: (self.admit(path, name), name)
            for kind, (path, name) in found.items()
            if self.source.kind != "operator" or path.is_file()
        }

    @property
    def fingerprint(self) -> str:
        """A digest of the size and the time or ETag of each file that has been read."""
        return hashlib.sha256("\n".join(sorted(self.versions.values())).encode()).hexdigest()

    def raise_fault(self) -> None:
        if self.remote.fault is not None:
            raise self.remote.fault from None

    def check_unchanged(self) -> None:
        for address, version in self.versions.items():
            if isinstance(address, Path) and _version(address) != version:
                raise ChangedError(f"{self.source.name} changed while it was being read; try again")

    def _probe(self, url: str) -> dict[str, tuple[Address, str]]:
        found: dict[str, tuple[Address, str]] = {}
        for kind, candidate in likely_sidecars(url):
            # Servers have many ways to say that a file is not there, a web page among them.
            with suppress(UnusableImageError, ForbiddenError):
                if kind not in found:
                    name = shown(candidate).rpartition("/")[2]
                    address = self.admit(candidate, name)
                    if b"<html" not in self.head(address, 1024).lower():
                        found[kind] = address, name
        return found


def _version(path: Path) -> str | None:
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    return f"{status.st_size} {status.st_mtime_ns}" if stat.S_ISREG(status.st_mode) else None
