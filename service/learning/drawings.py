"""The objects and labelled areas that were drawn in GIS layers, each with its class."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import shapely
from shapely import Geometry

from skewbox.model.data.labels import Dropped, marks_area
from skewbox.model.errors import DataError
from skewbox.service.learning.ground import polygons_of, with_short_edges
from skewbox.service.learning.layers import Feature, Layer

_CLASS_FIELDS = ("class", "class_name", "classname", "label", "category", "type", "kind")
_NEVER_CLASS = re.compile(r"(f|ogc_f|object|uu)?id|difficult|notes?|comments?|area|length")
_FLAGS = {"0": False, "false": False, "no": False, "1": True, "true": True, "yes": True}


@dataclass
class Drawing:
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


def read_drawing(layer: Layer, class_field: str | None, default: str, *, forced: bool) -> Drawing:
    """A layer without the attribute is of the class `default`, as is every layer when `forced`."""
    drawing, is_area = Drawing(), marks_area(layer.name)
    has_classes = any(class_field in feature.attributes for feature in layer.features)
    for feature in layer.features:
        name = " ".join(str(feature.attributes.get(class_field or "", "")).split())
        shape = feature.geometry
        if shape is None or shapely.get_dimensions(shape) < 2 or shape.is_empty:
            if is_area or marks_area(name):
                raise DataError(f"{feature.place}: a labelled area must be a polygon")
            drawing.dropped.append(Dropped(feature.place, "with no polygon"))
        elif is_area or marks_area(name):
            drawing.areas.append(with_short_edges(shape) if shape.length else shape)
        elif has_classes and not name and not forced:
            raise DataError(f"{feature.place} has no {class_field}; fill it in, or delete it")
        else:
            drawing.shapes.append(shape)
            drawing.names.append(default if forced else name or default)
            drawing.difficult.append(_is_difficult(feature))
            drawing.places.append(feature.place)
    if drawing.areas:
        areas = layer.on_ground(drawing.areas)
        drawing.areas = [polygons_of(shapely.make_valid(a, method="structure")) for a in areas]
    return _with_single_parts(drawing, layer.on_ground(drawing.shapes) if drawing.shapes else [])


def _is_difficult(feature: Feature) -> bool:
    flag = str(feature.attributes.get("difficult", 0)).strip().lower()
    if flag not in _FLAGS:
        raise DataError(f"{feature.place}: expected 0 or 1 for difficult, found {flag[:40]!r}")
    return _FLAGS[flag]


def _with_single_parts(drawing: Drawing, shapes: list[Geometry]) -> Drawing:
    """Parts that do not meet are objects of their own. Those split at the antimeridian meet."""
    result = Drawing(areas=drawing.areas, dropped=drawing.dropped)
    for shape, name, difficult, place in zip(
        shapes, drawing.names, drawing.difficult, drawing.places, strict=True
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
