"""Pixel operations that NumPy and GDAL do too slowly: masks, the stretch, and resampling."""

import math
from collections.abc import Callable, Iterable

import numpy as np
from numba import njit
from numpy.typing import NDArray
from rasterio.windows import Window

from skewbox.model.structures.boxes import Flags, Floats, Ints, Pixels

_SIDE, _FIRST_COUNT = 256, 16
_ENOUGH_WINDOWS = 16

_PATCH = 32

_BITS = 8
_ONE = 1 << _BITS


@njit(cache=True, nogil=True)
def blacken(pixels: Pixels, invalid: Flags) -> None:
    """Makes the invalid ones of (N, 3) pixels black."""
    for i in range(len(invalid)):
        if invalid[i]:
            pixels[i, 0] = pixels[i, 1] = pixels[i, 2] = 0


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
    """Finds each patch's least value, and dimmest and brightest pixel, as (3, patches).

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
    """Maps values onto bytes, rounded and clipped. NaN becomes 0."""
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


def needed_for(window: Window, width: int, height: int) -> Window:
    """The whole pixels of a `width` by `height` image that blend into `window`."""
    (top, bottom), (left, right) = window.toranges()
    rows = max(math.floor(top - 0.5), 0), min(math.ceil(bottom + 0.5), height)
    columns = max(math.floor(left - 0.5), 0), min(math.ceil(right + 0.5), width)
    return Window.from_slices(rows, columns)


def enlarge(pixels: Pixels, held: Window, window: Window, shape: tuple[int, int]) -> Pixels:
    """Enlarges `window` to `shape`, from `pixels`, which are those of `held`."""
    rows = _taps(window.row_off - held.row_off, window.height, shape[0], pixels.shape[0])
    columns = _taps(window.col_off - held.col_off, window.width, shape[1], pixels.shape[1])
    enlarged = np.empty((*shape, 3), np.uint8)
    _blend(pixels.reshape(len(pixels), -1), rows, columns, enlarged.reshape(shape[0], -1))
    return enlarged


def _taps(start: float, length: float, count: int, available: int) -> Ints:
    """Finds the two old pixels that each new one lies between, and the second's weight."""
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
