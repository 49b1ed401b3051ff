"""One range of values for a whole scene that is not 8-bit."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from skewbox.model.boxes import Flags, Floats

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


def patch_extremes(values: NDArray, invalid: Flags | None) -> Floats:
    """(3, patches): each patch's least value, and its dimmest and brightest pixel.

    A pixel is as bright as its brightest band, so that a flat colour has no contrast.
    """
    least, greatest = values.min(axis=0).astype(np.float32), values.max(axis=0).astype(np.float32)
    # Zero in every band is fill, whether or not the file says so.
    fill = (least == 0) & (greatest == 0)
    ignored = fill if invalid is None else fill | invalid
    if ignored.all():
        return np.empty((3, 0))
    extremes = []
    for plane, pick in ((least, np.fmin), (greatest, np.fmin), (greatest, np.fmax)):
        plane[ignored] = np.nan
        rows = [pick.reduce(plane[top : top + _PATCH]) for top in range(0, len(plane), _PATCH)]
        extremes.append(pick.reduceat(rows, np.arange(0, plane.shape[1], _PATCH), axis=1).ravel())
    return np.array(extremes, np.float64)[:, np.isfinite(extremes).all(axis=0)]


def to_bytes(band: NDArray, low: float, high: float) -> Floats:
    """Values from 0 to 255 that are rounded by a cast. NaN becomes 0."""
    with np.errstate(over="ignore", invalid="ignore"):
        values = np.subtract(band, low, dtype=np.float32)
        values *= 255 / (high - low)
        values += 0.5
    return np.fmin(np.fmax(values, 0, out=values), 255, out=values)
