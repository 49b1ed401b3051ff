"""The layers of a GeoJSON file, a GeoPackage or a shapefile, placed on the ground."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyproj
import shapely
from shapely import Geometry
from shapely.errors import ShapelyError

from skewbox.model.data.coco import read_json
from skewbox.model.errors import DataError
from skewbox.service.learning.ground import unwrap
from skewbox.service.scene.location import LONGITUDE_LATITUDE

LAYER_SUFFIXES = (".geojson", ".gpkg", ".shp")


@dataclass(frozen=True)
class Feature:
    place: str
    geometry: Geometry | None
    # By name in lower case, without those that are null or blank.
    attributes: dict[str, Any]


@dataclass(frozen=True)
class Layer:
    path: Path
    name: str
    crs: Any
    features: list[Feature]

    def on_ground(self, shapes: list[Geometry]) -> list[Geometry]:
        try:
            transformer = pyproj.Transformer.from_crs(self.crs, LONGITUDE_LATITUDE, always_xy=True)
        except pyproj.exceptions.ProjError:
            raise DataError(
                f"{self.path} has no coordinate system that is known; save it with one"
            ) from None
        points, owners = shapely.get_coordinates(shapes, return_index=True)
        points = np.column_stack(transformer.transform(*points.T))
        if not (np.abs(points) <= [361, 90]).all():
            raise DataError(
                f"the coordinates in {self.path} do not fit its coordinate system, "
                f"{pyproj.CRS(self.crs).name}; save it with the right one"
            )
        points = unwrap(points, points[np.searchsorted(owners, owners), 0])
        return shapely.set_coordinates(shapely.force_2d(shapes), points).tolist()


def is_geojson(content: Any) -> bool:
    return isinstance(content, dict) and content.get("type") in ("FeatureCollection", "Feature")


def read_layers(path: Path) -> list[Layer]:
    return _gdal_layers(path) if path.suffix.lower() in (".gpkg", ".shp") else [_geojson(path)]


def _geojson(path: Path) -> Layer:
    """Not through GDAL, which skips a feature that it cannot read, and fetches a linked `crs`."""
    content, place, features = read_json(path), str(path), []
    try:
        crs = content["crs"]["properties"].get("name") if content.get("crs") else LONGITUDE_LATITUDE
        members = [content] if content["type"] == "Feature" else content["features"]
        for number, member in enumerate(members, start=1):
            place, geometry = f"{path}: feature {number}", member["geometry"]
            shape = shapely.geometry.shape(geometry) if geometry else None
            features.append(_feature(place, shape, member.get("properties") or {}))
    except (AttributeError, LookupError, TypeError, ValueError, ShapelyError) as error:
        raise DataError(f"{place} is not valid GeoJSON: {error!r:.100}") from None
    return Layer(path, path.stem, crs, features)


def _gdal_layers(path: Path) -> list[Layer]:
    import pyogrio

    layers = []
    try:
        # QGIS keeps styles in tables that have no geometry.
        for name in (name for name, kind in pyogrio.list_layers(path.absolute()) if kind):
            about, numbers, shapes, columns = pyogrio.raw.read(
                path.absolute(), layer=name, return_fids=True
            )
            rows = zip(
                numbers, shapely.from_wkb(shapes), *(c.tolist() for c in columns), strict=True
            )
            features = [
                _feature(
                    f"{path}: {name}, feature {number}",
                    shape,
                    dict(zip(about["fields"], values, strict=True)),
                )
                for number, shape, *values in rows
            ]
            layers.append(Layer(path, name, about["crs"], features))
    except (pyogrio.errors.DataSourceError, pyogrio.errors.DataLayerError, ShapelyError) as error:
        raise DataError(f"{path} is damaged: {error}") from None
    return layers


def _feature(place: str, geometry: Geometry | None, attributes: dict[str, Any]) -> Feature:
    # GDAL gives a column of whole numbers as floats, with NaN for null, if it has any null.
    values = {
        name.strip().lower(): int(value) if isinstance(value, float) and value % 1 == 0 else value
        for name, value in attributes.items()
        if value is not None and value == value and str(value).strip()
    }
    return Feature(place, geometry, values)
