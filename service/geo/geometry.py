"""Shapes on the ground: the antimeridian, polygon repair, and which footprints overlap."""

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import shapely
from shapely import Geometry, affinity

from skewbox.model.structures.boxes import Floats, Ints
from skewbox.service.core.errors import UnusableImageError
from skewbox.service.geo.georeferencing import Georeferencing

_TURNS = (-360, 0, 360)
_EDGE_PIECES = 256

_STEPS = np.linspace(0, 1, 8, endpoint=False)
# Round the unit square, in enough steps to follow an edge that bends on the way to degrees.
_RING = np.column_stack(
    [np.r_[_STEPS, [1] * 8, 1 - _STEPS, [0] * 8], np.r_[[0] * 8, _STEPS, [1] * 8, 1 - _STEPS]]
)
# Scenes that share less than this of the smaller one only touch.
_MIN_SHARE = 0.002
_AT_A_TIME = 16


def touching(tree: shapely.STRtree, shape: Geometry) -> Ints:
    """The places of the shapes in `tree` that meet `shape`, on either side of the antimeridian."""
    return np.unique(tree.query([affinity.translate(shape, t) for t in _TURNS], "intersects")[1])


def outlines_of(footprints: list[bytes]) -> tuple[np.ndarray, float]:
    """Returns footprints as polygons, and the longitude that they lie about."""
    rings = np.frombuffer(b"".join(footprints), "<f8").reshape(len(footprints), -1, 2)
    longitude = float(rings[0, 0, 0])
    return shapely.make_valid(shapely.polygons(unwrap_rings(rings, longitude))), longitude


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


def unwrap(points: Floats, longitude: float | Floats) -> Floats:
    """Moves each of (..., 2) points by whole turns, to within half a turn of `longitude`."""
    return points - 360 * np.round((points[..., 0] - longitude) / 360)[..., None] * [1, 0]


def unwrap_rings(rings: Floats, longitude: float) -> Floats:
    """Moves shapes of (..., corners, 2) by whole turns, to lie in one piece near a meridian."""
    return unwrap(rings, unwrap(rings[..., :1, :], longitude)[..., 0])


def with_short_edges(shape: Geometry) -> Geometry:
    """Cuts long edges up, since a straight one bends in another coordinate system."""
    return shapely.segmentize(shape, shape.length / _EDGE_PIECES)


def polygons_of(shapes: Any) -> Geometry:
    """Unites shapes, repaired, and without the stray lines and points that cutting leaves."""
    parts = _polygonal_parts(shapes)
    # Most are apart already, and checking that takes a tenth of the time of a union.
    is_flat = (shapely.get_type_id(parts) == shapely.GeometryType.POLYGON).all()
    if len(parts) > 1 and is_flat and (whole := shapely.multipolygons(parts)).is_valid:
        return whole
    valid = shapely.make_valid(shapes, method="structure", keep_collapsed=False)
    return shapely.union_all(_polygonal_parts(valid))


def _polygonal_parts(shapes: Any) -> Any:
    parts = shapely.get_parts(shapely.get_parts(shapes))
    return parts[(shapely.get_dimensions(parts) == 2) & ~shapely.is_empty(parts)]


def area_in_pixels(area: Geometry, size: tuple[int, int], place: Georeferencing) -> Geometry:
    """Finds the pixels that an area of longitudes and latitudes covers, however large it is.

    Far from the image its projection is meaningless, so the area is cut to it first.
    """
    frame = shapely.box(0, 0, *size)
    edge = with_short_edges(frame.buffer(2, join_style="mitre"))
    ring = place.project(shapely.get_coordinates(edge))
    ring[:, 0] = np.unwrap(ring[:, 0], period=360)
    if abs(ring[0, 0] - ring[-1, 0]) > 180:
        pole = np.copysign(90, ring[0, 1])
        ring = np.vstack([ring, [ring[-1, 0], pole], [ring[0, 0], pole]])
    turns = [affinity.translate(area, turn) for turn in _TURNS]
    inside = polygons_of(shapely.intersection(turns, polygons_of(shapely.Polygon(ring))))
    if inside.is_empty:
        return inside
    return polygons_of(
        polygons_of(shapely.transform(with_short_edges(inside), place.to_pixels)) & frame
    )


def find_footprint(size: tuple[int, int], place: Georeferencing | None) -> bytes | None:
    """Returns the longitudes and latitudes round an image's edge, as little-endian doubles."""
    # The corners of a whole disc or world may lie off the Earth.
    with suppress(UnusableImageError):
        if place is not None:
            return place.project(_RING * size).astype("<f8").tobytes()
    return None
