"""Opens one file with the listed drivers alone, and refuses what is past the limits."""

import math
from typing import Any

import numpy as np
from rasterio._err import CPLE_BaseError
from rasterio._path import _UnparsedPath
from rasterio.errors import CRSError, RasterioError
from rasterio.io import DatasetReader

from skewbox.service.scene.errors import TooLargeError, UnknownFormatError, UnusableImageError
from skewbox.service.scene.sources.documents import names_another_file
from skewbox.service.scene.sources.source import Source

FORMATS = "GeoTIFF, JPEG 2000, NITF, PNG, JPEG, WebP or BMP"
DRIVERS = ("GTiff", "JP2OpenJPEG", "NITF", "PNG", "JPEG", "WEBP", "BMP")
# These decode only from the top.
SEQUENTIAL = ("JPEG", "PNG", "WEBP")
GDAL_ERRORS = (RasterioError, CPLE_BaseError, CRSError, UnicodeDecodeError)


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
    operators_own = source.trusted and not isinstance(source.path, str)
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
