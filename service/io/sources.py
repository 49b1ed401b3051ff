"""An image to read, as plain data that can be stored or sent to another process."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from skewbox.service.core.addresses import (
    Address,
    Roots,
    is_url,
    normal_url,
    printable,
    resolve_requested,
    shown,
)
from skewbox.service.core.errors import (
    TooLargeError,
    UnusableImageError,
)
from skewbox.service.core.limits import Limits

# The operator's own file may reach anything, a requested one its roots, and an upload nothing.
SourceKind = Literal["operator", "requested", "upload"]

IMAGE_SUFFIXES = {
    *(".tif", ".tiff", ".jp2", ".j2k", ".ntf", ".nitf"),
    *(".png", ".jpg", ".jpeg", ".webp", ".bmp"),
}
# The folders of the paths in GDAL's messages, which are not the user's business.
_FOLDERS = re.compile(r"(?<![\w.])/[^\s'\"`,:]*/")


@dataclass(frozen=True)
class Source:
    """An image file or folder, and what reading it may reach and cost."""

    path: Address = field(repr=False)
    # What messages call it.
    name: str
    kind: SourceKind = "operator"
    # The folders and URLs that a requested file may reach.
    roots: tuple[str, ...] = ()
    # An upload's sidecars: each one's ending after `path`, and what messages call it.
    sidecars: tuple[tuple[str, str], ...] = ()
    limits: Limits = field(default_factory=Limits)
    # Where temporary files may go. None is the system's temporary folder.
    scratch: Path | None = None

    def __post_init__(self) -> None:
        if isinstance(self.path, str) and not is_url(self.path):
            object.__setattr__(self, "path", Path(self.path))

    @property
    def confined_to(self) -> Roots:
        """The roots that its paths are checked against. An upload's are the server's own."""
        return self.roots if self.kind == "requested" else None

    def check_pixels(self, width: int, height: int, when: str = "") -> None:
        if self.limits.pixels is not None and width * height > self.limits.pixels:
            raise TooLargeError(
                f"{self.name} is {width}×{height} pixels{when}, over the limit of "
                f"{self.limits.pixels:,}; {self.limits.pixels_remedy}"
            )

    def damaged(self, error: BaseException) -> UnusableImageError:
        while error.__cause__ is not None:
            error = error.__cause__
        reason = printable(" ".join(_FOLDERS.sub("", str(error)).split()))
        return UnusableImageError(f"{self.name} is damaged or cut short: {reason}")


def operator_source(text: str) -> Source:
    """Makes a source of any path or URL, unrestricted, for the command line."""
    return Source(normal_url(text) if is_url(text) else Path(text), shown(text))


def requested_source(text: str, roots: Sequence[str], limits: Limits | None = None) -> Source:
    """Makes a source of what a request named, if it is inside `roots`."""
    address = resolve_requested(text, roots)
    return Source(address, shown(text), "requested", tuple(roots), limits=limits or Limits())
