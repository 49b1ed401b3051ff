"""Windows that stand for a whole raster."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from rasterio.windows import Window

_SIDE, _FIRST_COUNT = 256, 16
_ENOUGH_WINDOWS = 16


def sample(width: int, height: int, measure: Callable[[Window], NDArray]) -> list[NDArray]:
    """Measures all of a small raster, or evenly spread parts of a large one.

    An empty measure means that the window has no data. Where few have any, as along a road or in a
    sparse mosaic, the windows are laid more densely.
    """
    count = _FIRST_COUNT
    while True:
        windows = (
            Window.from_slices(rows, columns)
            for rows in _spans(height, count)
            for columns in _spans(width, count)
        )
        measures = [values for values in map(measure, windows) if values.size]
        if len(measures) >= _ENOUGH_WINDOWS or count * _SIDE >= max(width, height):
            return measures
        count *= 3


def _spans(extent: int, most: int) -> list[tuple[int, int]]:
    side = min(_SIDE, extent)
    starts = np.linspace(0, extent - side, min(most, -(-extent // side))).astype(int).tolist()
    return [(start, start + side) for start in starts]
