"""An array as a source. GDAL reads it in place, and so just as it reads a file."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
from numpy.typing import NDArray
from rasterio.crs import CRS
from rasterio.dtypes import dtype_rev, typename_fwd
from rasterio.enums import ColorInterp, MaskFlags
from rasterio.errors import CRSError
from rasterio.io import DatasetReader

from skewbox.service.core.errors import OptionError, UnusableImageError
from skewbox.service.io.dataset import SupervisedDataset
from skewbox.service.io.files import Files
from skewbox.service.io.gdal import environment, open_checked
from skewbox.service.io.sources import Source

# An axis any longer might as well be a side of the image.
_MOST_BANDS_GUESSED = 16


@dataclass(frozen=True, kw_only=True)
class ArraySource(Source):
    # (bands, H, W), and perhaps masked.
    values: NDArray
    # Its `transform` and `crs`, if it has them.
    georeferencing: dict[str, Any]


class _ArrayDataset(SupervisedDataset):
    """An array in GDAL's MEM driver. The driver takes no tags, so they are given here."""

    valid: DatasetReader | None = None

    @property
    def colorinterp(self) -> tuple[ColorInterp, ...]:
        """The bands' tags. Four of bytes are RGBA, as they are in a GeoTIFF that does not say."""
        is_rgba = self.dtypes == ("uint8",) * 4
        return (ColorInterp.undefined,) * (self.count - is_rgba) + (ColorInterp.alpha,) * is_rgba

    @property
    def mask_flag_enums(self) -> list[list[MaskFlags]]:
        return [[MaskFlags.per_dataset if self.valid else MaskFlags.all_valid]] * self.count

    def read_masks(self, indexes: Any = None, **options: Any) -> Any:
        assert self.valid is not None
        return self.valid.read(1, **options)


def array_source(
    array: Any, *, band_axis: int | None, transform: rasterio.Affine | None, crs: Any
) -> ArraySource:
    values = _bands_first(np.asanyarray(array), band_axis)
    # GDAL needs this machine's byte order, and seldom knows half precision.
    dtype = np.dtype("float32" if values.dtype.name == "float16" else values.dtype.name)
    # It also needs each value at a place of its own, further on than the last.
    values = values.astype(dtype, copy=min(values.strides) <= 0 or not values.flags.aligned)
    return ArraySource(Path(), "the array", values=values, georeferencing=_location(transform, crs))


@contextmanager
def open_array(source: ArraySource) -> Iterator[SupervisedDataset]:
    with ExitStack() as stack:
        stack.enter_context(environment())
        dataset = stack.enter_context(
            _in_place(np.ma.getdata(source.values), source, _ArrayDataset)
        )
        dataset.address, dataset.inputs = source.path, Files(source)
        dataset.placed = source.georeferencing
        if np.ma.is_masked(source.values):
            masked = np.ma.getmaskarray(source.values).all(axis=0, keepdims=True)
            valid = np.asarray(~masked, np.uint8)
            dataset.valid = stack.enter_context(_in_place(valid, source))
        yield dataset


def _in_place(values: NDArray, source: Source, kind: type[Any] = DatasetReader) -> Any:
    """Opens (bands, H, W) values, which must outlive the dataset."""
    (bands, lines, pixels), (band_step, line_step, pixel_step) = values.shape, values.strides
    name = (
        f"MEM:::DATAPOINTER={values.ctypes.data},BANDS={bands},LINES={lines},PIXELS={pixels},"
        f"DATATYPE={typename_fwd[dtype_rev[values.dtype.name]]},BANDOFFSET={band_step},"
        f"LINEOFFSET={line_step},PIXELOFFSET={pixel_step}"
    )
    # Such a name can read any memory, so it is allowed for this one call alone.
    with environment(GDAL_MEM_ENABLE_OPEN=True):
        return open_checked(name, source, ("MEM",), kind)


def _bands_first(array: NDArray, band_axis: int | None) -> NDArray:
    if array.ndim not in (2, 3) or not array.size:
        raise UnusableImageError(
            f"the array has the shape {array.shape}; give (height, width), "
            "(height, width, bands) or (bands, height, width)"
        )
    if array.dtype.kind not in "uif" or array.dtype.itemsize > 8:
        raise UnusableImageError(f"the array holds {array.dtype}; give integers or floats")
    if array.ndim == 2:
        return array.reshape(1, *array.shape)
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
