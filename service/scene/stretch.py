"""One range of values for a whole scene that is not 8-bit."""

from collections.abc import Iterable

import numpy as np

from skewbox.model.boxes import Floats

_PATCH = 32


def estimate_range(samples: Iterable[Floats]) -> tuple[float, float]:
    """The values to show as black and white, from (bands, H, W) samples with NaN where invalid.

    Patches count by their contrast. Sea and cloud are flat, so however much of the scene they
    cover, the range fits the parts where there is something to find.
    """
    darkest, brightest = np.hstack([np.empty((2, 0)), *map(_patch_extremes, samples)])
    if not len(darkest):
        return 0.0, 1.0
    contrast = (brightest - darkest) / np.maximum(np.abs(brightest) + np.abs(darkest), 1e-30)
    weights = contrast**2 + 1e-9
    low = float(np.quantile(darkest, 0.05, weights=weights, method="inverted_cdf"))
    high = float(np.quantile(brightest, 0.8, weights=weights, method="inverted_cdf"))
    # The gain is bounded by the scene's own level, so that ripples on open sea stay faint.
    shortfall = max(1.5 * abs(low) - (high - low), 0.0)
    low, high = low - shortfall / 3, high + 2 * shortfall / 3
    return (low, high) if high > low else (0.0, 1.0)


def _patch_extremes(sample: Floats) -> Floats:
    """(2, patches) least and greatest valid value of each patch that has one."""
    # Zero in every band is fill, whether or not the file says so.
    values = np.where((sample == 0).all(axis=0), np.nan, sample)
    rows, columns = (np.arange(0, side, _PATCH) for side in sample.shape[1:])
    extremes = np.stack(
        [
            pick.reduceat(pick.reduceat(pick.reduce(values), rows), columns, axis=1).ravel()
            for pick in (np.fmin, np.fmax)
        ]
    )
    return extremes[:, ~np.isnan(extremes[0])].astype(np.float64)
