"""Boxes as closed counter-clockwise rings, split where they cross the antimeridian."""

from dataclasses import dataclass

import numpy as np
import shapely

from skewbox.model.boxes import Floats
from skewbox.service.scene.features import PIXEL_CRS
from skewbox.service.scene.location import is_in_degrees

# About a tenth of a millimetre either way.
_DEGREE_DIGITS, _UNIT_DIGITS = 9, 4


@dataclass(frozen=True)
class Outlines:
    # (N, 5, 2), ending where they begin.
    rings: Floats
    # By row, the few that take the place of their ring.
    split: dict[int, shapely.MultiPolygon]


def close_outlines(corners: Floats, crs: str) -> Outlines:
    """From (N, 4, 2) corners in `crs`, which may run either way round."""
    in_degrees = crs != PIXEL_CRS and is_in_degrees(crs)
    rings = corners[:, [0, 1, 2, 3, 0]].astype(np.float64, copy=False)
    # No box can reach the antimeridian without a corner on its half of the Earth.
    wraps = in_degrees and np.abs(rings[..., 0]).max(initial=0) >= 90
    if wraps:
        longitudes = np.unwrap(rings[..., 0], period=360)
        turns = np.floor((longitudes.min(axis=1, keepdims=True) + 180) / 360)
        rings[..., 0] = longitudes - 360 * turns
    first, second = rings[:, 2] - rings[:, 0], rings[:, 3] - rings[:, 1]
    clockwise = first[:, 0] * second[:, 1] < first[:, 1] * second[:, 0]
    rings[clockwise] = rings[clockwise, ::-1]
    rings = rings.round(_DEGREE_DIGITS if in_degrees else _UNIT_DIGITS)
    crossing = np.flatnonzero(rings[..., 0].max(axis=1) > 180).tolist() if wraps else []
    return Outlines(rings, {row: _split_at_antimeridian(rings[row]) for row in crossing})


def _split_at_antimeridian(ring: Floats) -> shapely.MultiPolygon:
    halves = [
        shapely.clip_by_rect(shapely.Polygon(ring - [turn, 0]), -180, -90, 180, 90)
        for turn in (0, 360)
    ]
    whole = shapely.MultiPolygon([half for half in halves if not half.is_empty])
    return shapely.transform(shapely.orient_polygons(whole), lambda xy: xy.round(_DEGREE_DIGITS))
