"""The part of a scene that `bbox` and `aoi` ask for."""

import json
from functools import lru_cache
from typing import Any

import numpy as np
import pyproj
import shapely
from pyproj.exceptions import ProjError
from shapely.errors import ShapelyError

from skewbox.service.core.errors import OptionError
from skewbox.service.geo.geometry import area_in_pixels, polygons_of, with_short_edges
from skewbox.service.geo.georeferencing import LONGITUDE_LATITUDE, Georeferencing

# An area in degrees, taken for one in pixels, would be smaller than this.
_MIN_SQUARE_PIXELS = 16


# A request checks it and then uses it, and a job uses it for each input.
@lru_cache(maxsize=1)
def parse_aoi(text: str) -> tuple[shapely.Geometry, str | None]:
    """The union of the GeoJSON's polygons, and the system that its legacy `crs` member names."""
    try:
        document = json.loads(text.removeprefix("\ufeff"))
        named = (document.get("crs") or {}).get("properties", {}).get("name")
        crs = pyproj.CRS(named).to_wkt() if document.get("crs") else None
        shapes = [shapely.geometry.shape(geometry) for geometry in _geometries(document)]
        if not np.isfinite(shapely.get_coordinates(shapes)).all():
            raise ValueError("a coordinate is not a number")
        aoi = polygons_of(shapes)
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


def find_area(
    bbox: tuple[float, ...] | None,
    aoi: str | None,
    size: tuple[int, int],
    place: Georeferencing | None,
    image: str,
) -> shapely.Geometry | None:
    """Finds the area in an image's pixels. None is all of it, and an empty one misses it."""
    asked: dict[str, tuple[shapely.Geometry, str | None]] = {}
    if bbox is not None:
        asked["bbox"] = _rectangle(bbox, wraps=place is not None), None
    if aoi is not None:
        asked["aoi"] = parse_aoi(aoi)
    if not asked:
        return None
    frame, areas = shapely.box(0, 0, *size), []
    for name, (shape, crs) in asked.items():
        if place is not None:
            areas.append(area_in_pixels(_in_degrees(shape, crs, name), size, place))
        elif crs is None and shape.intersection(frame).area >= _MIN_SQUARE_PIXELS:
            areas.append(shape)
        else:
            raise OptionError(
                f"{name}: {image} has no location, so give an area in its "
                f"{size[0]}×{size[1]} pixels"
            )
    area = polygons_of(shapely.intersection_all([frame, *areas]))
    shapely.prepare(area)
    return area


def _rectangle(edges: tuple[float, ...], wraps: bool) -> shapely.Geometry:
    """Makes a bbox's polygon. As in RFC 7946, a west past its east crosses the antimeridian."""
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
    shape = with_short_edges(shape)
    points = np.column_stack(transformer.transform(*shapely.get_coordinates(shape).T))
    if not np.isfinite(points).all():
        return None
    points[:, 0] = np.unwrap(points[:, 0], period=360)
    return polygons_of(shapely.set_coordinates(shape, points))
