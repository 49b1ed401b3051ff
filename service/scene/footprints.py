"""Where scenes lie on the ground, and which of them overlap."""

from collections import Counter
from collections.abc import Mapping

import numpy as np
import shapely

from skewbox.model.boxes import Floats
from skewbox.service.scene.errors import UnusableImageError
from skewbox.service.scene.scene import Scene

_STEPS = np.linspace(0, 1, 8, endpoint=False)
# Round the unit square, in enough steps to follow an edge that bends on the way to degrees.
_RING = np.column_stack(
    [np.r_[_STEPS, [1] * 8, 1 - _STEPS, [0] * 8], np.r_[[0] * 8, _STEPS, [1] * 8, 1 - _STEPS]]
)
# Scenes that share less than this of the smaller one only touch.
_MIN_SHARE = 0.002
_AT_A_TIME = 16


def find_footprint(scene: Scene) -> bytes | None:
    """Longitudes and latitudes round the edge, as little-endian doubles."""
    if scene.location is None:
        return None
    try:
        return scene.location.project(_RING * [scene.width, scene.height]).astype("<f8").tobytes()
    except UnusableImageError:
        # The corners of a whole disc or world may lie off the Earth.
        return None


def about(points: Floats, longitude: float) -> Floats:
    """Shapes of (..., corners, 2), moved by whole turns to lie in one piece near a meridian."""
    moved, first = points.copy(), points[..., :1, 0]
    first = first - 360 * np.round((first - longitude) / 360)
    moved[..., 0] -= 360 * np.round((moved[..., 0] - first) / 360)
    return moved


def outlines_of(footprints: list[bytes]) -> tuple[np.ndarray, float]:
    """As polygons, and the longitude that they lie about."""
    rings = np.frombuffer(b"".join(footprints), "<f8").reshape(len(footprints), -1, 2)
    longitude = float(rings[0, 0, 0])
    return shapely.make_valid(shapely.polygons(about(rings, longitude))), longitude


def overlapping(footprints: Mapping[int, bytes]) -> list[int]:
    """The keys of those that overlap another. One such neighbour settles it for a scene."""
    if len(footprints) < 2:
        return []
    uses = Counter(footprints.values())
    outlines, _ = outlines_of(list(uses))
    tree, areas = shapely.STRtree(outlines), shapely.area(outlines)
    overlaps = np.array([count > 1 for count in uses.values()])
    for own, outline in enumerate(outlines):
        near = () if overlaps[own] else tree.query(outline)
        for first in range(0, len(near), _AT_A_TIME):
            others = np.setdiff1d(near[first : first + _AT_A_TIME], own, assume_unique=True)
            shared = shapely.area(shapely.intersection(outline, outlines[others]))
            hit = others[shared > _MIN_SHARE * np.minimum(areas[own], areas[others])]
            if len(hit):
                overlaps[[own, *hit]] = True
                break
    flags = dict(zip(uses, overlaps, strict=True))
    return [key for key, footprint in footprints.items() if flags[footprint]]
