"""The part of a scene that `bbox` and `aoi` ask for."""

import json
from typing import Any

import numpy as np
import pyproj
import shapely
from pyproj.exceptions import ProjError
from shapely.errors import ShapelyError

from skewbox.service.scene.errors import OptionError
from skewbox.service.scene.location import LONGITUDE_LATITUDE, Location
from skewbox.service.scene.options import DetectOptions
from skewbox.service.scene.scene import Scene

# Straight edges bend between coordinate systems, so they are cut into this many pieces first.
_PIECES = 256
# An area in degrees, taken for one in pixels, would be smaller than this.
_MIN_SQUARE_PIXELS = 16


def parse_aoi(text: str) -> tuple[shapely.Geometry, str | None]:
    """The union of the GeoJSON's polygons, and the system that its legacy `crs` member names."""
    try:
        document = json.loads(text.removeprefix("\ufeff"))
        named = (document.get("crs") or {}).get("properties", {}).get("name")
        crs = pyproj.CRS(named).to_wkt() if document.get("crs") else None
        shapes = [shapely.geometry.shape(geometry) for geometry in _geometries(document)]
        if not np.isfinite(shapely.get_coordinates(shapes)).all():
            raise ValueError("a coordinate is not a number")
        aoi = _polygons(shapes)
    except ProjError:
        raise OptionError("aoi: its crs member names no known coordinate system") from None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, ShapelyError):
        raise OptionError("aoi: send a GeoJSON polygon, feature or feature collection") from None
    if aoi.is_empty:
        raise OptionError("aoi: it holds no polygon")
    return aoi, crs


def _geometries(document: dict[str, Any]) -> list[dict[str, Any]]:
    features = document["features"] if document["type"] == "FeatureCollection" else [document]
    geometries = [part["geometry"] if part["type"] == "Feature" else part for part in features]
    return [geometry for geometry in geometries if geometry is not None]


def _polygons(shapes: Any) -> shapely.Geometry:
    valid = shapely.make_valid(shapes, method="structure", keep_collapsed=False)
    parts = shapely.get_parts(shapely.get_parts(valid))
    return shapely.union_all(parts[shapely.area(parts) > 0])


def find_area(scene: Scene, options: DetectOptions) -> shapely.Geometry | None:
    """In the scene's pixels. None is all of it, and an empty one misses it."""
    asked: dict[str, tuple[shapely.Geometry, str | None]] = {}
    if options.bbox is not None:
        asked["bbox"] = _rectangle(options.bbox, wraps=scene.location is not None), None
    if options.aoi is not None:
        asked["aoi"] = parse_aoi(options.aoi)
    if not asked:
        return None
    frame = shapely.box(0, 0, scene.width, scene.height)
    areas = []
    for name, (shape, crs) in asked.items():
        if scene.location is not None:
            areas.append(_in_pixels(_in_degrees(shape, crs, name), frame, scene.location))
        elif crs is None and shape.intersection(frame).area >= _MIN_SQUARE_PIXELS:
            areas.append(shape)
        else:
            raise OptionError(
                f"{name}: {scene.source.name} has no location, so give an area in its "
                f"{scene.width}×{scene.height} pixels"
            )
    area = _polygons(shapely.intersection_all([frame, *areas]))
    shapely.prepare(area)
    return area


def _rectangle(edges: tuple[float, ...], wraps: bool) -> shapely.Geometry:
    """As in RFC 7946, one whose west is past its east crosses the antimeridian."""
    west, south, east, north = edges
    if west > east and not (wraps and west > 0 > east):
        raise OptionError("bbox: give west,south,east,north, with west before east")
    return shapely.box(west, south, east + 360 * (west > east), north)


def _in_degrees(shape: shapely.Geometry, crs: str | None, name: str) -> shapely.Geometry:
    if crs is not None:
        shape = _reproject(shape, crs)
    if shape is None or (np.abs(shape.bounds) > [360, 90, 360, 90]).any():
        remedy = ", or name their system in a crs member" if name == "aoi" else ""
        raise OptionError(f"{name}: give longitudes, then latitudes, in degrees{remedy}")
    return shape


def _reproject(shape: shapely.Geometry, crs: str) -> shapely.Geometry | None:
    try:
        transformer = pyproj.Transformer.from_crs(crs, LONGITUDE_LATITUDE, always_xy=True)
    except ProjError:
        return None
    shape = _finely(shape)
    points = np.column_stack(transformer.transform(*shapely.get_coordinates(shape).T))
    if not np.isfinite(points).all():
        return None
    points[:, 0] = np.unwrap(points[:, 0], period=360)
    return _polygons(shapely.set_coordinates(shape, points))


def _in_pixels(shape: Any, frame: shapely.Geometry, location: Location) -> shapely.Geometry:
    """Far from the scene its projection is meaningless, so the shape is cut to it first."""
    ring = location.project(shapely.get_coordinates(_finely(frame.buffer(2, join_style="mitre"))))
    ring[:, 0] = np.unwrap(ring[:, 0], period=360)
    if abs(ring[0, 0] - ring[-1, 0]) > 180:
        pole = np.copysign(90, ring[0, 1])
        ring = np.vstack([ring, [ring[-1, 0], pole], [ring[0, 0], pole]])
    footprint = _polygons(shapely.Polygon(ring))
    turns = [shapely.affinity.translate(shape, turn) for turn in (-360, 0, 360)]
    inside = _polygons(shapely.intersection(turns, footprint))
    if inside.is_empty:
        return inside
    return _polygons(shapely.transform(_finely(inside), location.to_pixels))


def _finely(shape: shapely.Geometry) -> shapely.Geometry:
    return shapely.segmentize(shape, shape.length / _PIECES)
