"""Remote files as GDAL sees them: cached, read ahead, and reached through rasterio's opener."""

import io
from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import ExitStack

from skewbox.service.core.addresses import Roots, shown
from skewbox.service.core.errors import ChangedError
from skewbox.service.io.fetching import MAX_WHOLE_BYTES, ByteRange, fetch
from skewbox.service.io.gdal import published

_BLOCK = 64 << 10
_MOST_AHEAD = (8 << 20) // _BLOCK
_CACHED = (MAX_WHOLE_BYTES + (16 << 20)) // _BLOCK


class Remote:
    """The remote files of one open raster, which share a cache."""

    def __init__(self, roots: Roots, pauses: Sequence[float], proceed: Callable[[], None]) -> None:
        self._roots, self._pauses, self._proceed = roots, pauses, proceed
        self._blocks: OrderedDict[tuple[str, int], bytes] = OrderedDict()
        # The block that follows each run of fetches, and how far to read ahead if it is asked for.
        self._runs: dict[tuple[str, int], int] = {}
        self._files: dict[str, tuple[int, str]] = {}
        self._published = ExitStack()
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
        """Returns a path by which GDAL can read the file, and nothing beside it, in this thread."""
        file = published(lambda: RemoteFile(self, url), lambda: self.describe(url)[0])
        return self._published.enter_context(file)

    def close(self) -> None:
        self._published.close()
        self._blocks.clear()

    def _fetch(self, url: str, first: int, needed: int) -> None:
        # Scattered reads fetch only what they need; a run doubles its stride as it goes on.
        count = min(max(needed, self._runs.pop((url, first), 0)), _MOST_AHEAD)
        count = next((n for n in range(1, count) if (url, first + n) in self._blocks), count)
        part = fetch(
            url, first * _BLOCK, (first + count) * _BLOCK, self._roots, self._pauses, self._proceed
        )
        if self._files.setdefault(url, (part.size, part.version)) != (part.size, part.version):
            raise ChangedError(f"{shown(url)} changed while it was being read; try again")
        self._runs[url, first + count] = 2 * count
        self._keep(url, part)

    def _keep(self, url: str, part: ByteRange) -> None:
        for offset in range(0, len(part.data), _BLOCK):
            block, start = part.data[offset : offset + _BLOCK], part.start + offset
            if len(block) == _BLOCK or start + len(block) >= part.size:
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
