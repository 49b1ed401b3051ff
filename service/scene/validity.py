"""Pixels that hold no data. NumPy is several times slower across interleaved bands."""

import math

from numba import njit
from numpy.typing import NDArray

from skewbox.model.boxes import Flags, Pixels


@njit(cache=True, nogil=True)
def mark_missing(values: NDArray, nodata: float, invalid: Flags) -> None:
    """Flags each of (N, 1 or 3 bands) pixels that is `nodata` in all, or not finite in any."""
    middle, last = values.shape[1] // 2, values.shape[1] - 1
    for i in range(len(invalid)):
        a, b, c = float(values[i, 0]), float(values[i, middle]), float(values[i, last])
        is_finite = math.isfinite(a) & math.isfinite(b) & math.isfinite(c)
        invalid[i] |= ((a == nodata) & (b == nodata) & (c == nodata)) | (not is_finite)


@njit(cache=True, nogil=True)
def blacken(pixels: Pixels, invalid: Flags) -> None:
    """For (N, 3) pixels."""
    for i in range(len(invalid)):
        if invalid[i]:
            pixels[i, 0] = pixels[i, 1] = pixels[i, 2] = 0
