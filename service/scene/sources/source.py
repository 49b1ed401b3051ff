"""An image to read, as plain data that can be stored or sent to another process."""

import json
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path

from skewbox.service.scene.errors import TooLargeError, UnusableImageError

# A local file or folder is a Path, and a URL is a string.
Address = str | Path

_URL = re.compile(r"[a-z][a-z0-9+.-]*://", re.IGNORECASE)
# The folders of the paths in GDAL's messages, which are not the user's business.
_FOLDERS = re.compile(r"(?<![\w.])/[^\s'\"`,:]*/")


def is_url(text: str) -> bool:
    return bool(_URL.match(text))


def shown(address: Address) -> str:
    """For messages and logs. A URL's user and query may be secrets."""
    text = str(address)
    if "://" in text or text.startswith("/vsi"):
        text = re.sub(r"://[^/]*@", "://", re.split(r"[?#]", text)[0])
    return printable(text)


def printable(text: str) -> str:
    return "".join(letter if letter.isprintable() else "\ufffd" for letter in text[:1024])


@dataclass(frozen=True)
class Limits:
    pixels: int | None = None
    bands: int = 512
    # GDAL decodes a block whole, however small a window of it is read.
    block_bytes: int = 1 << 30


@dataclass(frozen=True)
class Source:
    """A file that the operator named (`trusted`), one that a request named, or an upload."""

    path: Address = field(repr=False)
    # What messages call it.
    name: str
    trusted: bool = True
    # What a file that a request named may reach. An upload has none.
    roots: tuple[str, ...] = ()
    # Of an upload: each sidecar's ending after `path`, and what messages call it.
    sidecars: tuple[tuple[str, str], ...] = ()
    limits: Limits = Limits()
    # Where temporary files may go. None is the system's temporary folder.
    scratch: Path | None = None

    def __post_init__(self) -> None:
        if isinstance(self.path, str) and not is_url(self.path):
            object.__setattr__(self, "path", Path(self.path))

    @property
    def uploaded(self) -> bool:
        return not self.trusted and not self.roots

    def to_json(self) -> str:
        return json.dumps(asdict(self), default=str)

    @staticmethod
    def from_json(text: str) -> "Source":
        fields = json.loads(text)
        fields["roots"] = tuple(fields["roots"])
        fields["sidecars"] = tuple(map(tuple, fields["sidecars"]))
        fields["limits"] = Limits(**fields["limits"])
        fields["scratch"] = fields["scratch"] and Path(fields["scratch"])
        return Source(**fields)

    def check_pixels(self, width: int, height: int, when: str = "") -> None:
        if self.limits.pixels is not None and width * height > self.limits.pixels:
            raise TooLargeError(
                f"{self.name} is {width}×{height} pixels{when}, over the limit of "
                f"{self.limits.pixels:,}; search a part with bbox, send it to /jobs, or raise "
                "SKEWBOX_MAX_PIXELS"
            )

    def damaged(self, error: BaseException) -> UnusableImageError:
        while error.__cause__ is not None:
            error = error.__cause__
        reason = printable(" ".join(_FOLDERS.sub("", str(error)).split()))
        return UnusableImageError(f"{self.name} is damaged or cut short: {reason}")
