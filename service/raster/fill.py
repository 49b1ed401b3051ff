"""Tells a raster's fill, declared or not, from its picture."""

import numpy as np
from numba import njit
from numpy.typing import NDArray

from skewbox.model.structures.boxes import Flags, Floats

# No picture holds these in every band, or anything as large as `_HUGE` in any.
_SENTINELS = (-9999.0, -32767.0, -32768.0, -99999.0, -2147483647.0, -2147483648.0)
_HUGE = 1e30
# Saturated pixels have these too, so they are fill only where a corner is made of one.
_BRIGHT_FILLS = (9999, 32767, 65535, 99999, 2**31 - 1, 2**32 - 1)
CORNER_SIDE = 8
# An area of a white fill's value is fill if a square of this side fits in it.
_SQUARE = 24


def corner_fill(corner: NDArray) -> float | None:
    """Returns the usual fill value that a corner's pixels all have, if there is one."""
    value = float(corner.flat[0])
    return value if (value < 0 or value in _BRIGHT_FILLS) and (corner == value).all() else None


@njit(cache=True, nogil=True)
def mark_missing(values: NDArray, fill: Floats, invalid: Flags) -> None:
    """Flags those of (N, 1 or 3 bands) pixels that are each band's `fill`, or cannot be data."""
    middle, last = values.shape[1] // 2, values.shape[1] - 1
    first_fill, middle_fill, last_fill = fill[0], fill[middle], fill[last]
    for i in range(len(invalid)):
        a, b, c = float(values[i, 0]), float(values[i, middle]), float(values[i, last])
        is_real = (abs(a) < _HUGE) & (abs(b) < _HUGE) & (abs(c) < _HUGE)
        is_fill = (a == first_fill) & (b == middle_fill) & (c == last_fill)
        invalid[i] = is_fill | (not is_real) or (a < -999 and a == b == c and a in _SENTINELS)


@njit(cache=True, nogil=True)
def without_small_areas(flags: Flags) -> Flags:
    """Keeps the connected areas that a wide square fits in: a collar, but not a white car."""
    height, width = flags.shape
    kept, stack = np.zeros((height, width), np.bool_), [(0, 0)][:0]
    # The side of the largest square that ends at each pixel of the row above, and of this one.
    above, sides = np.zeros(width + 1, np.int32), np.zeros(width + 1, np.int32)
    for row in range(height):
        above, sides = sides, above
        for column in range(width):
            side = 1 + min(above[column], above[column + 1], sides[column])
            sides[column + 1] = side if flags[row, column] else 0
            if sides[column + 1] >= min(_SQUARE, height, width) and not kept[row, column]:
                kept[row, column] = True
                stack.append((row, column))
            while stack:
                y, x = stack.pop()
                for v, u in ((y - 1, x), (y + 1, x), (y, x - 1), (y, x + 1)):
                    if 0 <= v < height and 0 <= u < width and flags[v, u] and not kept[v, u]:
                        kept[v, u] = True
                        stack.append((v, u))
    return kept
