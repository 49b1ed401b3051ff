"""The use of GDAL: its environment, its threads, and opening a file with listed drivers alone.

This is the only module that uses rasterio's private names.
"""

import math
import threading
import uuid
import warnings
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from itertools import product
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np
import rasterio
from rasterio import _vsiopener
from rasterio._err import CPLE_BaseError
from rasterio._path import _UnparsedPath
from rasterio.abc import FileContainer
from rasterio.enums import Interleaving
from rasterio.env import set_gdal_config
from rasterio.errors import CRSError, NotGeoreferencedWarning, RasterioError, RasterioIOError
from rasterio.io import DatasetReader
from rasterio.session import DummySession
from rasterio.windows import Window

from skewbox.model.errors import SkewboxError
from skewbox.service.core.errors import TooLargeError, UnknownFormatError, UnusableImageError
from skewbox.service.core.limits import GDAL_CACHE_BYTES
from skewbox.service.io.sources import Source

FORMATS = "GeoTIFF, JPEG 2000, NITF, PNG, JPEG, WebP or BMP"
DRIVERS = ("GTiff", "JP2OpenJPEG", "NITF", "PNG", "JPEG", "WEBP", "BMP")
# These decode only from the top.
SEQUENTIAL = ("JPEG", "PNG", "WEBP")
GDAL_ERRORS = (RasterioError, CPLE_BaseError, CRSError, UnicodeDecodeError)
# Without these, GDAL makes up pixels for a truncated file, or loses a thread's read error.
_STRICT = {
    "GDAL_PNG_WHOLE_IMAGE_OPTIM": False,
    "GDAL_ERROR_ON_LIBJPEG_WARNING": True,
    "VRT_NUM_THREADS": 1,
}
_MOST_PAGES = 16

Handle = TypeVar("Handle")
T = TypeVar("T")


def limit_block_cache() -> None:
    """Sets the size of GDAL's cache. It is the whole process's, so only our own programs do."""
    set_gdal_config("GDAL_CACHEMAX", GDAL_CACHE_BYTES)


def environment(**options: Any) -> rasterio.Env:
    """Returns GDAL's settings for reading, which hold in one thread while they are entered."""
    # An image need not be georeferenced. This silences only our own calls.
    warnings.filterwarnings("ignore", category=NotGeoreferencedWarning, module=r"skewbox\.")
    # With AWS keys in the environment, the default session would start boto3 for every file.
    return rasterio.Env(session=DummySession(), **_STRICT, **options)


def names_another_file(name: str) -> UnusableImageError:
    return UnusableImageError(
        f"{name} names another file in its OVERVIEW_FILE metadata; remove that item"
    )


def open_checked(
    path: str, source: Source, drivers: tuple[str, ...], kind: type[Any] = DatasetReader
) -> Any:
    try:
        dataset = kind(_UnparsedPath(path), driver=list(drivers))
    except GDAL_ERRORS as error:
        if "not recognized as" in str(error):
            formats = FORMATS if len(drivers) > 1 else "GeoTIFF"
            raise UnknownFormatError(f"{source.name} is not a {formats} image") from None
        raise source.damaged(error) from None
    try:
        _check(dataset, source)
    except BaseException:
        dataset.close()
        raise
    return dataset


def decoded_bytes(dataset: DatasetReader, shape: tuple[int, int]) -> int:
    return math.prod(shape) * sum(np.dtype(dtype).itemsize for dtype in dataset.dtypes)


def _check(dataset: DatasetReader, source: Source) -> None:
    # GDAL opens the path in this item with any driver, as soon as masks or overviews are used.
    operators_own = source.kind == "operator" and not isinstance(source.path, str)
    if not operators_own and dataset.get_tag_item("OVERVIEW_FILE", "OVERVIEWS"):
        raise names_another_file(source.name)
    if not dataset.count:
        raise UnusableImageError(f"{source.name} has no bands")
    if dataset.count > source.limits.bands:
        raise TooLargeError(
            f"{source.name} has {dataset.count} bands, over the limit of {source.limits.bands}; "
            "save those to search, or raise SKEWBOX_MAX_BANDS"
        )
    if any(dtype.startswith("complex") for dtype in dataset.dtypes):
        raise UnusableImageError(
            f"{source.name} holds complex (radar) samples; the model needs optical imagery"
        )
    if dataset.driver in SEQUENTIAL:
        source.check_pixels(dataset.width, dataset.height, " that must all be decoded")
    block = dataset.shape if dataset.driver == "WEBP" else dataset.block_shapes[0]
    if decoded_bytes(dataset, block) > source.limits.block_bytes:
        raise TooLargeError(
            f"{source.name} is stored in blocks of over {source.limits.block_bytes:,} bytes each; "
            "save it as a tiled GeoTIFF, or raise SKEWBOX_MAX_BLOCK_BYTES"
        )


def check_single_image(dataset: DatasetReader, source: Source) -> None:
    """Refuses a file with a second picture. A thumbnail or a cloud mask is far smaller."""
    if dataset.driver not in ("GTiff", "NITF"):
        return
    items = dataset.tags(ns="SUBDATASETS")
    for number in range(2, min(len(items) // 2, _MOST_PAGES) + 1):
        path = _UnparsedPath(items[f"SUBDATASET_{number}_NAME"])
        with suppress(*GDAL_ERRORS), DatasetReader(path, driver=[dataset.driver]) as other:
            if 2 * math.prod(other.shape) > math.prod(dataset.shape):
                raise UnusableImageError(
                    f"{source.name} holds {len(items) // 2} images; save each as a file of its "
                    "own, as gdal_translate -sds does"
                )


def stored_blocks(dataset: DatasetReader, window: Window) -> Iterator[tuple[int, str, int]]:
    """The offset, place and band of each block that a GeoTIFF stores under the window."""
    rows, columns = (
        range(int(start // side), math.ceil(end / side))
        for (start, end), side in zip(window.toranges(), dataset.block_shapes[0], strict=True)
    )
    bands = dataset.indexes if dataset.interleaving == Interleaving.band else (1,)
    for band, y, x in product(bands, rows, columns):
        if offset := dataset.get_tag_item(f"BLOCK_OFFSET_{x}_{y}", "TIFF", band):
            yield int(offset), f"{x}_{y}", band


def check_stored(dataset: DatasetReader, window: Window, path: Path) -> None:
    """Refuses a window past the end of the file, for which a direct read gives no error."""
    if last := max(stored_blocks(dataset, window), default=None):
        offset, place, band = last
        size = dataset.get_tag_item(f"BLOCK_SIZE_{place}", "TIFF", band)
        if size is None or offset + int(size) > path.stat().st_size:
            raise RasterioIOError("its pixels run past its end")


class HandleThread(Generic[Handle]):
    """A thread that keeps one thing open between calls, since GDAL's handles belong to a thread."""

    def __init__(self, name: str) -> None:
        self._thread, self._stack = ThreadPoolExecutor(1, name), ExitStack()
        self._open: tuple[Hashable, Handle] | None = None

    def submit(
        self,
        key: Hashable,
        opener: Callable[[], AbstractContextManager[Handle]],
        work: Callable[[Handle], T],
    ) -> Future[T]:
        """Runs `work` on the handle of `key`, which is opened unless it was the last one used."""

        def run() -> T:
            if self._open is None or self._open[0] != key:
                self._close()
                self._open = key, self._stack.enter_context(opener())
            try:
                return work(self._open[1])
            except BaseException:
                self._open = None
                # The handle's context turns a failure of GDAL's into a message.
                with self._stack:
                    raise

        return self._thread.submit(run)

    def release(self) -> None:
        """Closes the handle, once the work before it is done."""
        self._thread.submit(self._close)

    def close(self, *, wait: bool = True) -> None:
        self.release()
        self._thread.shutdown(wait)

    def _close(self) -> None:
        self._open = None
        # Closing a file that has changed says so, which is no concern of the next one.
        with suppress(SkewboxError):
            self._stack.close()


class _PublishedFiles(FileContainer):
    """A GDAL file system of Python file objects, each alone in its folder.

    `rasterio.open(opener=...)` would add and remove one for every file, in a table that other
    threads read without a lock. This one is registered on first use, and stays.
    """

    def __init__(self) -> None:
        # By path, the functions that open a file and give its size.
        self.files: dict[str, tuple[Callable[[], Any], Callable[[], int]]] = {}
        self._registry: dict[Any, Any] = {}
        self._open_files: dict[Any, Any] = {}
        self._lock, self._prefix = threading.Lock(), ""

    @contextmanager
    def visible(self) -> Iterator[str]:
        """Yields its paths' prefix. Meanwhile, it stands in for this thread's own openers."""
        variables = _vsiopener._OPENER_REGISTRY, _vsiopener._OPEN_FILE_EXIT_STACKS
        with ExitStack() as stack:
            for variable, own in zip(variables, (self._registry, self._open_files), strict=True):
                stack.callback(variable.set, variable.get({}))
                variable.set(own)
            with self._lock:
                if not self._prefix:
                    self._registration = _vsiopener._opener_registration("image", self)
                    self._prefix = self._registration.__enter__().removesuffix("image")
            yield self._prefix

    def open(self, path: str, mode: str = "rb", **options: Any) -> Any:
        return self.files[path][0]()

    def size(self, path: str) -> int:
        return self.files[path][1]()

    def isfile(self, path: str) -> bool:
        return path in self.files

    def isdir(self, path: str) -> bool:
        return False

    def ls(self, path: str) -> list[str]:
        return ["image"]

    def mtime(self, path: str) -> int:
        return 0

    def rm(self, path: str) -> None:
        raise PermissionError(path)


_PUBLISHED = _PublishedFiles()


@contextmanager
def published(opener: Callable[[], Any], size: Callable[[], int]) -> Iterator[str]:
    """Yields a path by which GDAL, in this thread, reads the file objects that `opener` gives."""
    path = f"{uuid.uuid4().hex}/image"
    _PUBLISHED.files[path] = opener, size
    try:
        with _PUBLISHED.visible() as prefix:
            yield prefix + path
    finally:
        del _PUBLISHED.files[path]
