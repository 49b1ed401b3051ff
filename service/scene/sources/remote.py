"""Remote files as GDAL sees them: cached, read ahead, and reached through rasterio's opener."""

import io
import uuid
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from rasterio import _vsiopener
from rasterio.abc import FileContainer

from skewbox.service.scene.errors import ChangedError
from skewbox.service.scene.sources.fetching import MAX_WHOLE_BYTES, Piece, fetch
from skewbox.service.scene.sources.roots import Roots
from skewbox.service.scene.sources.source import shown

_BLOCK = 64 << 10
_MOST_AHEAD = (8 << 20) // _BLOCK
_CACHED = (MAX_WHOLE_BYTES + (16 << 20)) // _BLOCK


class Remote:
    """The remote files of one open raster, which share a cache."""

    def __init__(self, roots: Roots, proceed: Callable[[], None]) -> None:
        self._roots, self._proceed = roots, proceed
        self._blocks: OrderedDict[tuple[str, int], bytes] = OrderedDict()
        # The block that follows each run of fetches, and how far to read ahead if it is asked for.
        self._runs: dict[tuple[str, int], int] = {}
        self._files: dict[str, tuple[int, str]] = {}
        self._published: list[str] = []
        # An exception cannot pass through GDAL, which sees only a short read. It waits here.
        self.fault: Exception | None = None

    def describe(self, url: str) -> tuple[int, str]:
        """The file's size and version."""
        if url not in self._files:
            self._fetch(url, 0, 1)
        return self._files[url]

    def read(self, url: str, start: int, count: int) -> bytes:
        stop = min(start + count, self.describe(url)[0])
        last, parts = (stop - 1) // _BLOCK, []
        while start < stop:
            index, offset = divmod(start, _BLOCK)
            if (url, index) not in self._blocks:
                self._fetch(url, index, last + 1 - index)
            self._blocks.move_to_end((url, index))
            parts.append(self._blocks[url, index][offset : offset + stop - start])
            start += len(parts[-1])
        return b"".join(parts)

    def publish(self, url: str) -> str:
        """A path by which GDAL can read the file, and nothing beside it, from this thread."""
        _vsiopener._OPENER_REGISTRY.set(_REGISTRY)
        _vsiopener._OPEN_FILE_EXIT_STACKS.set(_OPEN_FILES)
        path = f"{uuid.uuid4().hex}/image"
        _PUBLISHED[path] = self, url
        self._published.append(path)
        return _PREFIX + path

    def close(self) -> None:
        while self._published:
            del _PUBLISHED[self._published.pop()]
        self._blocks.clear()

    def _fetch(self, url: str, first: int, needed: int) -> None:
        # Scattered reads fetch only what they need; a run doubles its stride as it goes on.
        count = min(max(needed, self._runs.pop((url, first), 0)), _MOST_AHEAD)
        count = next((n for n in range(1, count) if (url, first + n) in self._blocks), count)
        piece = fetch(url, first * _BLOCK, (first + count) * _BLOCK, self._roots, self._proceed)
        if self._files.setdefault(url, (piece.size, piece.version)) != (piece.size, piece.version):
            raise ChangedError(f"{shown(url)} changed while it was being read; try again")
        self._runs[url, first + count] = 2 * count
        self._keep(url, piece)

    def _keep(self, url: str, piece: Piece) -> None:
        for offset in range(0, len(piece.data), _BLOCK):
            block, start = piece.data[offset : offset + _BLOCK], piece.start + offset
            if len(block) == _BLOCK or start + len(block) >= piece.size:
                self._blocks[url, start // _BLOCK] = block
                self._blocks.move_to_end((url, start // _BLOCK))
        while len(self._blocks) > _CACHED:
            self._blocks.popitem(last=False)


class RemoteFile(io.RawIOBase):
    def __init__(self, remote: Remote, url: str) -> None:
        self._remote, self._url, self._position = remote, url, 0

    def read(self, size: int = -1) -> bytes:
        if self._remote.fault is not None:
            return b""
        try:
            data = self._remote.read(self._url, self._position, size if size >= 0 else 1 << 62)
        except Exception as error:  # noqa: BLE001 - raised again once GDAL returns.
            self._remote.fault = error
            return b""
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = 0, self._position, self._remote.describe(self._url)[0]
        self._position = max(origins[whence] + offset, 0)
        return self._position

    def tell(self) -> int:
        return self._position


_PUBLISHED: dict[str, tuple[Remote, str]] = {}


class _Container(FileContainer):
    def open(self, path: str, mode: str = "rb", **options: Any) -> RemoteFile:
        return RemoteFile(*_PUBLISHED[path])

    def size(self, path: str) -> int:
        remote, url = _PUBLISHED[path]
        return remote.describe(url)[0]

    def isfile(self, path: str) -> bool:
        return path in _PUBLISHED

    def isdir(self, path: str) -> bool:
        return False

    def ls(self, path: str) -> list[str]:
        return ["image"]

    def mtime(self, path: str) -> int:
        return 0

    def rm(self, path: str) -> None:
        raise PermissionError(path)


# `rasterio.open(opener=...)` would add and remove a GDAL file system for every file, in a table
# that other threads read without a lock. One is registered for the life of the process instead.
_REGISTRY: dict[Any, Any] = {}
_vsiopener._OPENER_REGISTRY.set(_REGISTRY)
_OPEN_FILES: dict[Any, Any] = {}
_REGISTRATION = _vsiopener._opener_registration("image", _Container())
_PREFIX = _REGISTRATION.__enter__().removesuffix("image")
