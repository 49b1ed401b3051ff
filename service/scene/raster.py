"""Opening a source with GDAL, so that it reaches nothing that it should not."""

import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import IO, Any

import rasterio
from PIL import ExifTags, Image, JpegImagePlugin, PngImagePlugin, TiffImagePlugin, WebPImagePlugin
from rasterio.env import set_gdal_config
from rasterio.errors import NotGeoreferencedWarning
from rasterio.io import DatasetReader
from rasterio.session import DummySession
from rasterio.windows import Window

from skewbox.service.scene.errors import TooLargeError
from skewbox.service.scene.sources.direct import check_stored, direct_reading
from skewbox.service.scene.sources.files import Files
from skewbox.service.scene.sources.opening import (
    GDAL_ERRORS,
    SEQUENTIAL,
    decoded_bytes,
    open_checked,
)
from skewbox.service.scene.sources.placing import location_from_sidecars
from skewbox.service.scene.sources.source import Address, Source
from skewbox.service.scene.sources.staging import Stage
from skewbox.service.scene.sources.supervision import naming_a_full_disk
from skewbox.service.scene.sources.tiled_copy import TiledCopy

__all__ = ["GDAL_ERRORS", "Source", "exif_orientation", "open_raster", "with_random_access"]

_CACHE_BYTES = 192 << 20
# About how many rows a search reads at once.
_WINDOW_ROWS = 1024
# GDAL ignores orientation tags. Unlike `Image.open`, all but the last take any size of picture.
_PICTURES: dict[str, Callable[[IO[bytes]], Image.Image]] = {
    "GTiff": TiffImagePlugin.TiffImageFile,
    "JPEG": JpegImagePlugin.JpegImageFile,
    "PNG": PngImagePlugin.PngImageFile,
    "WEBP": WebPImagePlugin.WebPImageFile,
}
# Without these, GDAL makes up pixels for a truncated file.
_STRICT = {"GDAL_PNG_WHOLE_IMAGE_OPTIM": False, "GDAL_ERROR_ON_LIBJPEG_WARNING": True}

warnings.filterwarnings("ignore", category=NotGeoreferencedWarning)
# The cache is the whole process's. In an Env, the first thread to leave would lift the limit.
set_gdal_config("GDAL_CACHEMAX", _CACHE_BYTES)


def _or_from_sidecars(name: str) -> property:
    own = getattr(DatasetReader, name)
    return property(lambda raster: raster.placed.get(name) or own.__get__(raster))


class Raster(DatasetReader):
    """A dataset whose location includes its sidecars', and whose reads are supervised."""

    address: Address
    inputs: Files
    placed: dict[str, Any] = {}  # noqa: RUF012 - replaced, never changed.
    tiled_copy: TiledCopy | None = None

    crs = _or_from_sidecars("crs")
    transform = _or_from_sidecars("transform")
    gcps = _or_from_sidecars("gcps")
    rpcs = _or_from_sidecars("rpcs")

    def read(self, indexes: Any = None, **options: Any) -> Any:
        return self._supervise("read", indexes, options)

    def read_masks(self, indexes: Any = None, **options: Any) -> Any:
        return self._supervise("read_masks", indexes, options)

    def get_tag_item(self, *arguments: Any, **options: Any) -> str | None:
        item = super().get_tag_item(*arguments, **options)
        # After a failed request, a block would seem to be absent.
        if hasattr(self, "inputs"):
            self.inputs.raise_fault()
        return item

    def _supervise(self, method: str, indexes: Any, options: dict[str, Any]) -> Any:
        window, out = options.get("window"), options.get("out")
        area = window.width * window.height if window else self.width * self.height
        self.inputs.supervisor.proceed(int(area))
        try:
            if (
                self.driver == "GTiff"
                and self.compression is None
                and isinstance(self.address, Path)
            ):
                check_stored(self, window or Window(0, 0, self.width, self.height), self.address)
            shape = options.get("out_shape") if out is None else out.shape
            copy = self.tiled_copy and self.tiled_copy.holding(window, shape)
            return getattr(super() if copy is None else copy, method)(indexes, **options)
        finally:
            # GDAL takes a failed request for a damaged file, or passes over it.
            self.inputs.raise_fault()


@contextmanager
def open_raster(source: Source) -> Iterator[Raster]:
    """GDAL's settings are local to a thread, so read in the thread that opened."""
    files = Files(source)
    with ExitStack() as stack:
        # With AWS keys in the environment, the default session would start boto3 for every file.
        stack.enter_context(rasterio.Env(session=DummySession(), **_STRICT))
        stack.callback(files.remote.close)
        try:
            with naming_a_full_disk():
                dataset = _open(files, stack)
            files.raise_fault()
            yield dataset
        except Exception:
            files.raise_fault()
            files.check_unchanged()
            raise
        files.raise_fault()
        files.check_unchanged()


def _open(files: Files, stack: ExitStack) -> Raster:
    source, stage = files.source, Stage(files, stack)
    address = files.admit(source.path, source.name)
    try:
        path, drivers = stage.add(address, source.name)
        with direct_reading() if isinstance(address, Path) else nullcontext():
            dataset: Raster = stack.enter_context(open_checked(path, source, drivers, Raster))
        dataset.address, dataset.inputs = address, files
        dataset.placed = location_from_sidecars(dataset, address, files, stage)
    except GDAL_ERRORS as error:
        raise source.damaged(error) from None
    return dataset


def with_random_access(dataset: Raster, source: Source, stack: ExitStack) -> Raster:
    """Decodes each row once, where the rows that windows share would not stay in GDAL's cache."""
    rows = dataset.height if dataset.driver in SEQUENTIAL else min(dataset.height, _WINDOW_ROWS)
    in_rows = dataset.block_shapes[0][1] == dataset.width and dataset.driver != "VRT"
    if in_rows and decoded_bytes(dataset, (rows, dataset.width)) > _CACHE_BYTES / 4:
        with naming_a_full_disk():
            folder = tempfile.TemporaryDirectory(dir=source.scratch, prefix="skewbox-")
        path = Path(stack.enter_context(folder)).absolute()
        dataset.tiled_copy = TiledCopy(dataset, path, dataset.inputs.supervisor)
        stack.callback(dataset.tiled_copy.close)
    return dataset


def exif_orientation(dataset: Raster, source: Source) -> int:
    """From 1, stored as displayed, to 8."""
    if dataset.driver not in _PICTURES:
        return 1
    try:
        with (
            dataset.inputs.open(dataset.address) as file,
            _PICTURES[dataset.driver](file) as picture,
        ):
            # The PNG class's own method would decode the whole picture to look past its end.
            orientation = Image.Image.getexif(picture).get(ExifTags.Base.Orientation, 1)
    except (OSError, SyntaxError, ValueError):
        # Pillow declines some files that GDAL reads, such as multispectral TIFF.
        return 1
    except Image.DecompressionBombError:
        raise TooLargeError(
            f"{source.name} is too large to read as {dataset.driver}; convert it to GeoTIFF"
        ) from None
    return orientation if orientation in range(1, 9) else 1
