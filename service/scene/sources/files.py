"""Local and remote files behind one face, each checked against the roots before it is touched."""

import os
import stat
from contextlib import suppress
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
from skewbox.service.scene.sources.sidecars import likely_sidecars, sidecars_beside
from skewbox.service.scene.sources.source import Address, Source, printable, shown
from skewbox.service.scene.sources.supervision import current_supervisor

MAX_TEXT_BYTES = 16 << 20


class Files:
    """What one source reads. It remembers each file's version."""

    def __init__(self, source: Source) -> None:
        self.source, self.supervisor = source, current_supervisor()
        self.roots = None if source.trusted or source.uploaded else source.roots
        self.remote = Remote(self.roots, self.supervisor.proceed)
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
        """By kind, the address of each file that belongs to an image, and what to call it."""
        if isinstance(image, str):
            return self._probe(image)
        if self.source.uploaded:
            found = {kind: (Path(f"{image}{kind}"), name) for kind, name in self.source.sidecars}
        else:
            paths = sidecars_beside(image)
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
