"""An array as a source, by way of a temporary GeoTIFF, so that it is read as any file is."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
from numpy.typing import NDArray
from rasterio.crs import CRS
from rasterio.errors import CRSError
from rasterio.windows import Window

from skewbox.service.scene.errors import OptionError, UnusableImageError
from skewbox.service.scene.raster import Source

# An axis any longer might as well be a side of the image.
_MOST_BANDS_GUESSED = 16
_BLOCK_SIDE = 256


@contextmanager
def array_source(
    array: Any, *, band_axis: int | None, transform: rasterio.Affine | None, crs: Any
) -> Iterator[Source]:
    bands = _bands_first(np.asanyarray(array), band_axis)
    count, height, width = bands.shape
    # In this machine's byte order. GeoTIFF readers seldom know half precision.
    dtype = np.dtype("float32" if bands.dtype.name == "float16" else bands.dtype.name)
    profile = {"count": count, "height": height, "width": width, "dtype": dtype}
    profile |= _location(transform, crs)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "array.tif")
        with rasterio.open(path, "w", "GTiff", tiled=True, bigtiff="IF_SAFER", **profile) as file:
            for top in range(0, height, _BLOCK_SIDE):
                strip = bands[:, top : top + _BLOCK_SIDE]
                window = Window(0, top, width, strip.shape[1])
                file.write(np.ma.getdata(strip).astype(dtype, copy=False), window=window)
                if np.ma.isMaskedArray(bands):
                    file.write_mask(~np.ma.getmaskarray(strip).all(axis=0), window=window)
        yield Source(path, "the array")


def _bands_first(array: NDArray, band_axis: int | None) -> NDArray:
    if array.ndim not in (2, 3) or not array.size:
        raise UnusableImageError(
            f"the array has the shape {array.shape}; give (height, width), "
            "(height, width, bands) or (bands, height, width)"
        )
    if array.dtype.kind not in "uif" or array.dtype.itemsize > 8:
        raise UnusableImageError(f"the array holds {array.dtype}; give integers or floats")
    if array.ndim == 2:
        return array[None]
    first, _, last = array.shape
    if band_axis is None and first != last and min(first, last) <= _MOST_BANDS_GUESSED:
        band_axis = 0 if first < last else 2
    if band_axis not in (0, 2, -1):
        raise OptionError(
            f"band_axis: for the shape {array.shape}, give 0 if bands come first, or 2 if last"
        )
    return array if band_axis == 0 else array.transpose(2, 0, 1)


def _location(transform: rasterio.Affine | None, crs: Any) -> dict[str, Any]:
    if transform is None and crs is None:
        return {}
    # Six bare numbers come in two orders, GDAL's and rasterio's.
    if not isinstance(transform, rasterio.Affine) or crs is None:
        raise OptionError(
            "to locate an array, give both transform, as a rasterio.Affine, and the crs it leads to"
        )
    try:
        return {"transform": transform, "crs": CRS.from_user_input(crs)}
    except (CRSError, ValueError) as error:
        raise OptionError(f"crs: {error}") from None
