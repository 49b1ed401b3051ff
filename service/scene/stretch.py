"""One range of values for a whole scene that is not 8-bit, and its mapping onto bytes."""

from collections.abc import Iterable

import numpy as np
from numba import njit
from numpy.typing import NDArray

from skewbox.model.boxes import Flags, Floats, Pixels

_PATCH = 32


def estimate_range(samples: Iterable[Floats]) -> tuple[float, float]:
    """The values to show as black and white, from the `patch_extremes` of some windows.

    Patches count by their contrast. Sea and cloud are flat, so however much of the scene they
    cover, the range fits the parts where there is something to find.
    """
    patches = np.hstack([np.empty((3, 0)), *samples])
    darkest, dimmest, brightest = patches
    if not len(darkest):
        return 0.0, 1.0
    contrast = (brightest - dimmest) / np.maximum(np.abs(brightest) + np.abs(dimmest), 1e-30)
    weights = contrast**4 + 1e-18
    low = float(np.quantile(darkest, 0.05, weights=weights, method="inverted_cdf"))
    high = float(np.quantile(brightest, 0.8, weights=weights, method="inverted_cdf"))
    # The gain is bounded by the scene's own level, so that ripples on open sea stay faint.
    shortfall = max(1.5 * abs(low) - (high - low), 0.0)
    low, high = low - shortfall / 3, high + 2 * shortfall / 3
    return (low, high) if high > low else (0.0, 1.0)


def patch_extremes(values: NDArray, invalid: Flags) -> Floats:
    """(3, patches) for (H, W, bands): each patch's least value, and dimmest and brightest pixel.

    A pixel is as bright as its brightest band, so that a flat colour has no contrast.
    """
    extremes = np.full((*-(-np.array(invalid.shape) // _PATCH), 3), [np.inf, np.inf, -np.inf])
    _find_extremes(values, invalid, extremes)
    return extremes[np.isfinite(extremes).all(axis=2)].T


@njit(cache=True, nogil=True)
def _find_extremes(values: NDArray, invalid: Flags, extremes: Floats) -> None:
    height, width, bands = values.shape
    for y in range(height):
        for first in range(0, width, _PATCH):
            patch = extremes[y // _PATCH, first // _PATCH]
            darkest, dimmest, brightest = patch[0], patch[1], patch[2]
            for x in range(first, min(first + _PATCH, width)):
                a, b, c = values[y, x, 0], values[y, x, bands // 2], values[y, x, bands - 1]
                least, greatest = min(a, b, c), max(a, b, c)
                # Zero in every band is fill, whether or not the file says so.
                if not (invalid[y, x] or least == greatest == 0):
                    darkest = min(darkest, least)
                    dimmest, brightest = min(dimmest, greatest), max(brightest, greatest)
            patch[0], patch[1], patch[2] = darkest, dimmest, brightest


def to_bytes(values: NDArray, low: float, high: float) -> Pixels:
    """Rounded and clipped. NaN becomes 0."""
    pixels = np.empty(values.shape, np.uint8)
    with np.errstate(over="ignore"):
        _stretch(values.ravel(), np.float32(low), np.float32(255 / (high - low)), pixels.ravel())
    return pixels


@njit(cache=True, nogil=True)
def _stretch(values: NDArray, low: np.float32, gain: np.float32, pixels: Pixels) -> None:
    black, white = np.float32(0), np.float32(255)
    for i in range(len(values)):
        level = (np.float32(values[i]) - low) * gain + np.float32(0.5)
        level = level if level > black else black
        pixels[i] = np.int32(level if level < white else white)
