"""Local and remote files behind one face, each checked against the roots before it is touched."""

import os
import re
import stat
from collections import defaultdict
from pathlib import Path
from typing import IO, cast

from skewbox.service.scene.errors import (
    ChangedError,
    ForbiddenError,
    MissingError,
    TooLargeError,
    UnusableImageError,
)
from skewbox.service.scene.sources.remote import Remote, RemoteFile
from skewbox.service.scene.sources.roots import confine
from skewbox.service.scene.sources.source import Address, Source, printable, shown
from skewbox.service.scene.sources.supervision import current_supervisor

WORLD, PRJ, RPB, RPC_TEXT, AUX = ".wld", ".prj", ".RPB", "_RPC.TXT", ".aux.xml"
OVERVIEWS, MASK = ".ovr", ".msk"
MAX_TEXT_BYTES = 16 << 20

_WORLD_ENDINGS = "wld|tfw|tifw|tiffw|jgw|jpw|jpgw|jpegw|pgw|pngw|bpw|bmpw|j2w|jp2w|wpw|webpw|nfw"
_SIDECAR = re.compile(
    rf"(.+?)(\.({_WORLD_ENDINGS})|\.prj|\.rpb|[._]rpc\.txt|\.aux\.xml|\.ovr|\.msk|\.imd)",
    re.IGNORECASE | re.DOTALL,
)
_KINDS = {".rpb": RPB, "_rpc.txt": RPC_TEXT, ".rpc.txt": RPC_TEXT, ".imd": ".IMD"}


def split_sidecar(name: str) -> tuple[str, str] | None:
    """The lower-case name or stem of the image that a sidecar belongs to, and its kind."""
    if not (match := _SIDECAR.fullmatch(name)):
        return None
    ending = match[2].lower()
    return match[1].lower(), WORLD if match[3] else _KINDS.get(ending, ending)


def file_name(address: Address) -> str:
    return shown(address).rpartition("/")[2]


class Files:
    """What one source reads. It remembers each file's version."""

    def __init__(self, source: Source) -> None:
        self.source, self.supervisor = source, current_supervisor()
        self.roots = None if source.trusted or source.uploaded else source.roots
        self.remote = Remote(self.roots, self.supervisor.proceed)
        self.versions: dict[Address, str] = {}
        self._folders: dict[Path, dict[str, dict[str, Path]]] = {}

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
        """By kind, the address of each file that belongs to an image, and what to call it."""
        if isinstance(image, str):
            return self._probe(image)
        if self.source.uploaded:
            found = {kind: (Path(f"{image}{kind}"), name) for kind, name in self.source.sidecars}
        else:
            owners = self._owners(image.parent)
            # These describe one file's pixels, so a shared stem is not enough.
            by_stem = owners.get(image.stem.lower(), {}).items()
            paths = {kind: path for kind, path in by_stem if kind not in (AUX, OVERVIEWS, MASK)}
            paths |= owners.get(image.name.lower(), {})
            found = {kind: (path, printable(path.name)) for kind, path in paths.items()}
        return {
            kind: (self.admit(path, name), name)
            for kind, (path, name) in found.items()
            if not self.source.trusted or path.is_file()
        }

    def raise_fault(self) -> None:
        if self.remote.fault is not None:
            raise self.remote.fault from None

    def check_unchanged(self) -> None:
        for address, version in self.versions.items():
            if isinstance(address, Path) and _version(address) != version:
                raise ChangedError(f"{self.source.name} changed while it was being read; try again")

    def _owners(self, folder: Path) -> dict[str, dict[str, Path]]:
        if folder not in self._folders:
            owners = self._folders[folder] = defaultdict(dict)
            if os.access(folder, os.R_OK):
                for name in sorted(os.listdir(folder)):  # noqa: PTH208
                    if parts := split_sidecar(name):
                        owners[parts[0]][parts[1]] = folder / name
        return self._folders[folder]

    def _probe(self, url: str) -> dict[str, tuple[Address, str]]:
        """A server cannot be listed, so the usual names are tried. A signature covers one file."""
        stem, _, suffix = url.rpartition(".")
        if "?" in url or not suffix.isalnum():
            return {}
        short = f"{suffix[0]}{suffix[-1]}{'W' if suffix.isupper() else 'w'}"
        endings = f".{short}", WORLD, PRJ, RPB, RPB.lower(), RPC_TEXT, RPC_TEXT.lower()
        found: dict[str, tuple[Address, str]] = {}
        for candidate in (url + AUX, *(stem + ending for ending in endings)):
            kind = (split_sidecar(candidate) or ("", WORLD))[1]
            if kind not in found:
                try:
                    found[kind] = self.admit(candidate, shown(candidate)), file_name(candidate)
                except (UnusableImageError, ForbiddenError) as error:
                    # Servers have many ways to say that a file is not there.
                    if isinstance(error, ChangedError):
                        raise
        return found


def _version(path: Path) -> str | None:
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    return f"{status.st_size} {status.st_mtime_ns}" if stat.S_ISREG(status.st_mode) else None
