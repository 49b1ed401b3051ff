"""An answer as RFC 7946 GeoJSON."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import shapely
from pydantic_core import to_json

from skewbox.model.boxes import Floats
from skewbox.service.scene.features import PIXEL_CRS
from skewbox.service.scene.location import LONGITUDE_LATITUDE, is_in_degrees
from skewbox.service.scene.pipeline import Answer

MEDIA_TYPE = "application/geo+json"
_FEATURES_A_CHUNK = 4096
# About a tenth of a millimetre either way.
_DEGREE_DIGITS, _UNIT_DIGITS = 9, 4


def write_geojson(answer: Answer) -> Iterator[bytes]:
    """The FeatureCollection in pieces, so that a large one is never whole in memory."""
    crs = answer.metadata.crs
    head: dict[str, Any] = {"type": "FeatureCollection", "metadata": answer.metadata}
    if crs not in (LONGITUDE_LATITUDE, PIXEL_CRS):
        # RFC 7946 dropped this member, but it is how GDAL and QGIS learn of another system.
        name = f"urn:ogc:def:crs:{crs.replace(':', '::')}"
        head["crs"] = {"type": "name", "properties": {"name": name}}
    yield to_json(head)[:-1] + b',"features":['
    for first in range(0, len(answer.features.detections), _FEATURES_A_CHUNK):
        features = _features(answer, slice(first, first + _FEATURES_A_CHUNK))
        yield (b"," if first else b"") + to_json(features, inf_nan_mode="null")[1:-1]
    yield b"]}\n"


def _features(answer: Answer, part: slice) -> list[dict[str, Any]]:
    features, crs = answer.features, answer.metadata.crs
    found = features.detections[part]
    # Rounding can carry an angle to the open end of its range.
    angles = np.degrees(found.boxes[:, 4]).round(2)
    columns = {
        "class": np.array(answer.classes, object)[found.labels],
        "score": found.scores.round(4),
        "x_px": found.boxes[:, 0].round(2),
        "y_px": found.boxes[:, 1].round(2),
        "length_px": found.boxes[:, 2].round(2),
        "width_px": found.boxes[:, 3].round(2),
        "angle_deg": np.where(angles >= 90, -90.0, angles),
        "length_m": features.lengths[part].round(3),
        "width_m": features.widths[part].round(3),
        "azimuth_deg": features.azimuths[part].round(2) % 180,
    }
    rows = zip(*(values.tolist() for values in columns.values()), strict=True)
    geometries = _geometries(features.outlines[part], crs != PIXEL_CRS and is_in_degrees(crs))
    return [
        {
            "type": "Feature",
            "id": i,
            "geometry": geometry,
            "properties": dict(zip(columns, row, strict=True)),
        }
        for i, (geometry, row) in enumerate(zip(geometries, rows, strict=True), start=part.start)
    ]


def _geometries(outlines: Floats, in_degrees: bool) -> list[dict[str, Any]]:
    """Closed counter-clockwise rings, split where they cross the antimeridian."""
    rings = outlines[:, [0, 1, 2, 3, 0]]
    if in_degrees:
        longitudes = np.unwrap(rings[..., 0], period=360)
        rings[..., 0] = longitudes - 360 * np.floor(
            (longitudes.min(axis=1, keepdims=True) + 180) / 360
        )
    first, second = rings[:, 2] - rings[:, 0], rings[:, 3] - rings[:, 1]
    clockwise = first[:, 0] * second[:, 1] < first[:, 1] * second[:, 0]
    rings[clockwise] = rings[clockwise, ::-1]
    rings = rings.round(_DEGREE_DIGITS if in_degrees else _UNIT_DIGITS)
    geometries = [{"type": "Polygon", "coordinates": [ring]} for ring in rings.tolist()]
    if in_degrees:
        for index in np.flatnonzero(rings[..., 0].max(axis=1) > 180):
            geometries[index] = _split_at_antimeridian(rings[index])
    return geometries


def _split_at_antimeridian(ring: Floats) -> dict[str, Any]:
    halves = [
        shapely.clip_by_rect(shapely.Polygon(ring - [turn, 0]), -180, -90, 180, 90)
        for turn in (0, 360)
    ]
    rings = [shapely.get_coordinates(shapely.orient_polygons(half)) for half in halves]
    return {
        "type": "MultiPolygon",
        "coordinates": [[r.round(_DEGREE_DIGITS).tolist()] for r in rings if len(r)],
    }
