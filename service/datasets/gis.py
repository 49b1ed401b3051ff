"""Labels that were drawn in a GIS: GeoJSON, GeoPackage or shapefile layers over located images."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyproj
import shapely
from shapely import Geometry
from shapely.errors import ShapelyError

from skewbox.model.errors import DataError
from skewbox.model.structures.nms import rotated_nms
from skewbox.service.datasets.coco import read_json
from skewbox.service.datasets.labels import Dropped, LabelFile, Shape, Size, marks_area
from skewbox.service.datasets.layout import UNSPLIT, Folder, Layout, Reader, by_key
from skewbox.service.datasets.rasters import RasterInfo, open_ground_transform
from skewbox.service.geo.geometry import polygons_of, touching, unwrap, with_short_edges
from skewbox.service.geo.georeferencing import LONGITUDE_LATITUDE

LAYER_SUFFIXES = (".geojson", ".gpkg", ".shp")

_CLASS_FIELDS = ("class", "class_name", "classname", "label", "category", "type", "kind")
_NEVER_CLASS = re.compile(r"(f|ogc_f|object|uu)?id|difficult|notes?|comments?|area|length")
_FLAGS = {"0": False, "false": False, "no": False, "1": True, "true": True, "yes": True}

DEFAULT_CLASS = "object"
_LABEL_WORD = r"(?:labels?|annotations?)"
_SAME_OBJECT_IOU = 0.9


@dataclass(frozen=True)
class VectorFeature:
    place: str
    geometry: Geometry | None
    # The attributes by name in lower case, without those that are null or blank.
    attributes: dict[str, Any]


@dataclass(frozen=True)
class Layer:
    path: Path
    name: str
    crs: Any
    features: list[VectorFeature]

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
    return isinstance(content, dict) and content.get("type") in (
        "FeatureCollection",
        "Feature",
    )


def read_layers(path: Path) -> list[Layer]:
    return _gdal_layers(path) if path.suffix.lower() in (".gpkg", ".shp") else [_geojson(path)]


def _geojson(path: Path) -> Layer:
    """Reads GeoJSON without GDAL, which skips unreadable features and fetches a linked `crs`."""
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


def _feature(place: str, geometry: Geometry | None, attributes: dict[str, Any]) -> VectorFeature:
    # GDAL gives a column of whole numbers as floats, with NaN for null, if it has any null.
    values = {
        name.strip().lower(): int(value) if isinstance(value, float) and value % 1 == 0 else value
        for name, value in attributes.items()
        if value is not None and value == value and str(value).strip()
    }
    return VectorFeature(place, geometry, values)


@dataclass
class VectorLabels:
    """One layer's polygons, on the ground."""

    shapes: list[Geometry] = field(default_factory=list)
    names: list[str] = field(default_factory=list)
    difficult: list[bool] = field(default_factory=list)
    places: list[str] = field(default_factory=list)
    areas: list[Geometry] = field(default_factory=list)
    dropped: list[Dropped] = field(default_factory=list)


def choose_class_field(layers: Sequence[Layer], asked: str | None, required: bool) -> str | None:
    """The attribute that holds the class. None makes each layer one class."""
    values: dict[str, list[Any]] = defaultdict(list)
    for layer in layers:
        for feature in layer.features if not marks_area(layer.name) else ():
            for name, value in feature.attributes.items():
                values[name].append(value)
    if asked is not None:
        if asked.lower() not in values:
            raise DataError(
                f"no label has a value for {asked}; they have {', '.join(values) or 'no attribute'}"
            )
        return asked.lower()
    usual = next((name for name in _CLASS_FIELDS if name in values), None)
    others = [
        name
        for name, own in values.items()
        if not _NEVER_CLASS.fullmatch(name) and all(isinstance(v, str | int) for v in own)
    ]
    if usual or not others or not required:
        return usual
    words = [name for name in others if all(isinstance(v, str) for v in values[name])]
    if len(words) == 1 and len(set(own := values[words[0]])) <= max(1, len(own) / 3):
        return words[0]
    raise DataError(
        f"the class could be in {' or '.join(others)}; name the attribute with --class-field, or "
        "give every object one class with --class-name"
    )


def read_vector_labels(
    layer: Layer, class_field: str | None, default: str, *, forced: bool
) -> VectorLabels:
    """Reads a layer's objects.

    A layer without the attribute is of the class `default`, as is every layer when `forced`.
    """
    vectors, is_area = VectorLabels(), marks_area(layer.name)
    has_classes = any(class_field in feature.attributes for feature in layer.features)
    for feature in layer.features:
        name = " ".join(str(feature.attributes.get(class_field or "", "")).split())
        shape = feature.geometry
        if shape is None or shapely.get_dimensions(shape) < 2 or shape.is_empty:
            if is_area or marks_area(name):
                raise DataError(f"{feature.place}: a labelled area must be a polygon")
            vectors.dropped.append(Dropped(feature.place, "with no polygon"))
        elif is_area or marks_area(name):
            vectors.areas.append(with_short_edges(shape) if shape.length else shape)
        elif has_classes and not name and not forced:
            raise DataError(f"{feature.place} has no {class_field}; fill it in, or delete it")
        else:
            vectors.shapes.append(shape)
            vectors.names.append(default if forced else name or default)
            vectors.difficult.append(_is_difficult(feature))
            vectors.places.append(feature.place)
    if vectors.areas:
        areas = layer.on_ground(vectors.areas)
        vectors.areas = [polygons_of(shapely.make_valid(a, method="structure")) for a in areas]
    return _with_single_parts(vectors, layer.on_ground(vectors.shapes) if vectors.shapes else [])


def _is_difficult(feature: VectorFeature) -> bool:
    flag = str(feature.attributes.get("difficult", 0)).strip().lower()
    if flag not in _FLAGS:
        raise DataError(f"{feature.place}: expected 0 or 1 for difficult, found {flag[:40]!r}")
    return _FLAGS[flag]


def _with_single_parts(vectors: VectorLabels, shapes: list[Geometry]) -> VectorLabels:
    """Parts that do not meet are objects of their own. Those split at the antimeridian meet."""
    result = VectorLabels(areas=vectors.areas, dropped=vectors.dropped)
    for shape, name, difficult, place in zip(
        shapes, vectors.names, vectors.difficult, vectors.places, strict=True
    ):
        parts = shapely.get_parts(shape)
        if len(parts) > 1:
            parts = shapely.get_parts(shapely.union_all(shapely.make_valid(parts)))
        # Crossed corners make an invalid polygon, but the same box.
        result.shapes += shapely.convex_hull(parts).tolist()
        result.names += [name] * len(parts)
        result.difficult += [difficult] * len(parts)
        result.places += [place] * len(parts)
    return result


# Some of a drawing's shapes, by their places in it.
Selection = tuple[VectorLabels, Sequence[int]]


def gis_layout(
    folder: Folder,
    files: Sequence[Path],
    info_of: Callable[[Path], RasterInfo],
    *,
    class_field: str | None,
    class_name: str | None,
) -> Layout:
    images = folder.images()
    footprints = {image: _footprint(image, info_of(image)) for image in images}
    owners = _owners(folder, files, images)
    layers = [layer for path in files for layer in read_layers(path)]
    class_field = choose_class_field(layers, class_field, required=class_name is None)
    chosen: dict[Path, list[Selection]] = defaultdict(list)
    areas: dict[Path, list[shapely.Geometry]] = defaultdict(list)
    dropped = []
    for layer in layers:
        default = class_name or _layer_class(layer, layer.path in owners)
        vectors = read_vector_labels(layer, class_field, default, forced=class_name is not None)
        split = folder.split_of(layer.path)
        served = owners.get(layer.path) or [
            image for image in images if split in (UNSPLIT, folder.split_of(image))
        ]
        tree, used = shapely.STRtree(vectors.shapes), np.zeros(len(vectors.shapes), bool)
        area_tree = shapely.STRtree(vectors.areas)
        for image in served:
            places = touching(tree, footprints[image])
            used[places] = True
            if vectors.areas:
                near = area_tree.geometries[touching(area_tree, footprints[image])]
                areas[image] += near.tolist() or [shapely.Polygon()]
            if len(places) or layer.path in owners:
                chosen[image].append((vectors, places.tolist()))
        if len(used) and not used.any():
            raise DataError(
                f"no label of {layer.path} lies on {served[0] if len(served) == 1 else 'an image'}"
                "; check its coordinate system, or move it away"
            )
        off = [Dropped(vectors.places[i], "that lie on no image") for i in np.flatnonzero(~used)]
        dropped += vectors.dropped + off

    # Where images have files of their own, one that has none may have been forgotten.
    splits: dict[str, dict[Path, Reader | None]] = defaultdict(dict)
    served_splits = {folder.split_of(path) for path in files}
    for image in images:
        split = folder.split_of(image)
        is_covered = not owners and {UNSPLIT, split} & served_splits
        splits[split][image] = (
            partial(_labels, image, info_of(image), chosen[image], areas[image])
            if chosen[image] or areas[image] or is_covered
            else None
        )
    kind = (
        f"GIS layers, classes from {class_field}"
        if class_field and not class_name
        else "GIS layers"
    )
    return Layout(
        kind, dict(splits), "add {stem}.geojson, with no features if it shows none", dropped
    )


def _footprint(image: Path, raster: RasterInfo) -> shapely.Geometry:
    if raster.footprint is None:
        raise DataError(
            f"{image} has no location, so GIS labels cannot be placed on it; georeference it, "
            "or move it away"
        )
    return raster.footprint


def _owners(
    folder: Folder, files: Sequence[Path], images: Sequence[Path]
) -> dict[Path, list[Path]]:
    """The images of each file that is named after one, as `a.geojson` or `a_labels.gpkg` is."""

    def stem(path: Path) -> str:
        name = path.stem if path.stem.count(".") == 0 else re.sub(r"\.tiff?$", "", path.stem)
        return re.sub(rf"^{_LABEL_WORD}[ _.-]|[ _.-]{_LABEL_WORD}$", "", name.lower())

    named, owners = by_key(images, lambda image: image.stem.lower()), {}
    for path in files:
        if image := folder.nearest(path, named.get(stem(path), []), folder.split_of(path)):
            owners[path] = [image]
    return owners


def _layer_class(layer: Layer, is_owned: bool) -> str:
    """Names a class after its layer: `boats.geojson`, but not `labels` or `tile_17`."""
    is_named_for_image = is_owned and layer.name == layer.path.stem
    is_generic = re.search(rf"\d|^{_LABEL_WORD}$", layer.name.lower())
    return DEFAULT_CLASS if is_named_for_image or is_generic else layer.name


def _labels(
    image: Path,
    raster: RasterInfo,
    chosen: Sequence[Selection],
    areas: Sequence[shapely.Geometry],
    size: Size,
) -> LabelFile:
    rows = [(vectors, i) for vectors, places in chosen for i in places]
    points, owners = shapely.get_coordinates([d.shapes[i] for d, i in rows], return_index=True)
    with open_ground_transform(image) as ground:
        outlines = np.split(ground.to_pixels(points), np.flatnonzero(np.diff(owners)) + 1)
        area = ground.part_in(shapely.union_all(areas)) if areas else None
    shapes = [
        Shape(d.places[i], d.names[i], outline, d.difficult[i])
        for (d, i), outline in zip(rows, outlines, strict=False)
    ]
    # An image shows only a part of what its edge cuts.
    labels = _without_repeats(LabelFile.of(shapes, raster.aspect)).within(raster.outline)
    return replace(labels, area=area)


def _without_repeats(labels: LabelFile) -> LabelFile:
    """Files of overlapping images, or two copies of a layer, give an object twice."""
    groups = np.unique(labels.names, return_inverse=True)[1]
    repeated = np.ones(len(groups), bool)
    repeated[rotated_nms(labels.boxes, np.ones(len(groups)), groups, max_iou=_SAME_OBJECT_IOU)] = (
        False
    )
    return labels.without(repeated, "that repeat another")
