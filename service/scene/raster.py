"""Opening image files with GDAL, so that an upload reaches nothing but itself."""

import math
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import rasterio
import rasterio.shutil
from PIL import ExifTags, Image, JpegImagePlugin, PngImagePlugin, TiffImagePlugin, WebPImagePlugin
from rasterio._err import CPLE_BaseError
from rasterio.errors import CRSError, NotGeoreferencedWarning, RasterioError
from rasterio.io import DatasetReader

from skewbox.service.scene.errors import TooLargeError, UnknownFormatError, UnusableImageError

FORMATS = "GeoTIFF, JPEG 2000, NITF, PNG, JPEG, WebP or BMP"
MAX_BANDS = 512
# GDAL decodes a block whole, however small a window of it is read.
MAX_BLOCK_BYTES = 1 << 30
GDAL_ERRORS = (RasterioError, CPLE_BaseError, CRSError, UnicodeDecodeError)

_DRIVERS = ["GTiff", "JP2OpenJPEG", "NITF", "PNG", "JPEG", "WEBP", "BMP"]
_CACHE_BYTES = 256 << 20
# These decode only from the top.
_SEQUENTIAL = ("JPEG", "PNG", "WEBP")
# GDAL ignores orientation tags. Unlike `Image.open`, these take a picture of any size.
_PICTURES: dict[str, Callable[[Path], Image.Image]] = {
    "GTiff": TiffImagePlugin.TiffImageFile,
    "JPEG": JpegImagePlugin.JpegImageFile,
    "PNG": PngImagePlugin.PngImageFile,
    "WEBP": WebPImagePlugin.WebPImageFile,
}
# Without these, GDAL makes up pixels for a truncated file.
_STRICT = {"GDAL_PNG_WHOLE_IMAGE_OPTIM": False, "GDAL_ERROR_ON_LIBJPEG_WARNING": True}
_ALONE = {"GDAL_DISABLE_READDIR_ON_OPEN": "EMPTY_DIR", "GDAL_PAM_ENABLED": False}

warnings.filterwarnings("ignore", category=NotGeoreferencedWarning)


@dataclass(frozen=True)
class Source:
    path: Path
    # What messages call it.
    name: str
    # Only a file that the operator named may use the files beside it, or be a VRT.
    trusted: bool = True
    max_pixels: float = math.inf
    # Where a temporary copy may go. None is the system's temporary folder.
    scratch: Path | None = None

    def check_pixels(self, width: int, height: int, when: str = "") -> None:
        if width * height > self.max_pixels:
            raise TooLargeError(
                f"{self.name} is {width}×{height} pixels{when}, over the limit of "
                f"{self.max_pixels:,.0f}; raise SKEWBOX_MAX_PIXELS, or use 'skewbox detect'"
            )

    def damaged(self, error: BaseException) -> UnusableImageError:
        while error.__cause__ is not None:
            error = error.__cause__
        reason = str(error).replace(str(self.path.absolute()), self.name)
        return UnusableImageError(f"{self.name} is damaged or cut short: {reason}")


@contextmanager
def open_raster(source: Source) -> Iterator[DatasetReader]:
    """GDAL's settings are local to a thread, so read in the thread that opened."""
    if not source.path.is_file():
        raise UnusableImageError(f"{source.name} is not a file")
    with rasterio.Env(GDAL_CACHEMAX=_CACHE_BYTES, **_STRICT, **({} if source.trusted else _ALONE)):
        try:
            drivers = [*_DRIVERS, "VRT"] if source.trusted else _DRIVERS
            dataset = DatasetReader(source.path.absolute(), driver=drivers)
        except GDAL_ERRORS as error:
            if "not recognized as" in str(error):
                raise UnknownFormatError(f"{source.name} is not a {FORMATS} image") from None
            raise source.damaged(error) from None
        with dataset:
            _check(dataset, source)
            yield dataset


def _check(dataset: DatasetReader, source: Source) -> None:
    # GDAL opens the path in this item with any driver, as soon as masks or overviews are used.
    if not source.trusted and dataset.get_tag_item("OVERVIEW_FILE", "OVERVIEWS"):
        raise UnusableImageError(
            f"{source.name} names another file in its OVERVIEW_FILE metadata; remove that item"
        )
    if not 1 <= dataset.count <= MAX_BANDS:
        raise UnusableImageError(f"{source.name} has {dataset.count} bands, not 1 to {MAX_BANDS}")
    if any(dtype.startswith("complex") for dtype in dataset.dtypes):
        raise UnusableImageError(
            f"{source.name} holds complex (radar) samples; the model needs optical imagery"
        )
    source.check_pixels(dataset.width, dataset.height)
    if _decoded_bytes(dataset, dataset.block_shapes[0]) > MAX_BLOCK_BYTES:
        raise TooLargeError(
            f"{source.name} is stored in blocks of over {MAX_BLOCK_BYTES >> 20} MiB each; "
            "save it as a tiled GeoTIFF"
        )


def _decoded_bytes(dataset: DatasetReader, shape: tuple[int, int]) -> int:
    return math.prod(shape) * sum(np.dtype(dtype).itemsize for dtype in dataset.dtypes)


def with_random_access(dataset: DatasetReader, source: Source, stack: ExitStack) -> DatasetReader:
    """Copies a sequential file that GDAL's cache cannot hold, so that it is decoded only once."""
    if (
        dataset.driver not in _SEQUENTIAL
        or _decoded_bytes(dataset, dataset.shape) < _CACHE_BYTES / 4
    ):
        return dataset
    copy = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=source.scratch)), "tiled.tif")
    rasterio.shutil.copy(dataset, copy, driver="GTiff", tiled=True, bigtiff="IF_SAFER")
    return stack.enter_context(rasterio.open(copy, driver="GTiff"))


def exif_orientation(dataset: DatasetReader, source: Source) -> int:
    """From 1, stored as displayed, to 8."""
    if dataset.driver not in _PICTURES:
        return 1
    try:
        with _PICTURES[dataset.driver](source.path) as picture:
            # The PNG class's own method would decode the whole picture to look past its end.
            orientation = Image.Image.getexif(picture).get(ExifTags.Base.Orientation, 1)
    except (OSError, SyntaxError, ValueError):
        # Pillow declines some files that GDAL reads, such as multispectral TIFF.
        return 1
    return orientation if orientation in range(1, 9) else 1
