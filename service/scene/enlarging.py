"""Bilinear enlargement of 8-bit RGB. GDAL's takes as long as the model does."""

import math

import numpy as np
from numba import njit
from rasterio.windows import Window

from skewbox.model.boxes import Ints, Pixels

_BITS = 8
_ONE = 1 << _BITS


def needed_for(window: Window, width: int, height: int) -> Window:
    """The whole pixels of a `width` by `height` image that blend into `window`."""
    (top, bottom), (left, right) = window.toranges()
    rows = max(math.floor(top - 0.5), 0), min(math.ceil(bottom + 0.5), height)
    columns = max(math.floor(left - 0.5), 0), min(math.ceil(right + 0.5), width)
    return Window.from_slices(rows, columns)


def enlarge(pixels: Pixels, held: Window, window: Window, shape: tuple[int, int]) -> Pixels:
    """`window` at `shape`, from `pixels`, which are those of `held`."""
    rows = _taps(window.row_off - held.row_off, window.height, shape[0], pixels.shape[0])
    columns = _taps(window.col_off - held.col_off, window.width, shape[1], pixels.shape[1])
    enlarged = np.empty((*shape, 3), np.uint8)
    _blend(pixels.reshape(len(pixels), -1), rows, columns, enlarged.reshape(shape[0], -1))
    return enlarged


def _taps(start: float, length: float, count: int, available: int) -> Ints:
    """For each new pixel, the two old ones that it lies between, and the second's weight."""
    places = (start + (np.arange(count) + 0.5) * length / count - 0.5).clip(0, available - 1)
    first = np.floor(places)
    taps = first, np.minimum(first + 1, available - 1), np.round((places - first) * _ONE)
    # Unsigned indices need no check for wrapping.
    return np.column_stack(taps).astype(np.uint32)


@njit(cache=True, nogil=True)
def _blend(source: Pixels, rows: Ints, columns: Ints, target: Pixels) -> None:
    line = np.empty(source.shape[1], np.uint16)
    for y in range(len(rows)):
        upper, lower, weight = source[rows[y, 0]], source[rows[y, 1]], np.uint16(rows[y, 2])
        rest, out = np.uint16(_ONE - weight), target[y]
        for i in range(len(line)):
            line[i] = upper[i] * rest + lower[i] * weight
        for x in range(len(columns)):
            left, right, share = 3 * columns[x, 0], 3 * columns[x, 1], columns[x, 2]
            for band in range(3):
                first, second = line[np.uintp(left + band)], line[np.uintp(right + band)]
                total = first * (_ONE - share) + second * share + _ONE**2 // 2
                out[3 * x + band] = total >> 2 * _BITS
