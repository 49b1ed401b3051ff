"""The labels of DIOR-R, HRSC2016, roLabelImg and CVAT's Pascal VOC: an XML file for each image."""

import math
from pathlib import Path
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from skewbox.model.errors import DataError
from skewbox.model.structures.boxes import corners
from skewbox.service.datasets.labels import LabelFile, Shape, Size, check_size

_FORMATS = {"annotation": "Pascal VOC", "hrsc_image": "HRSC2016"}
_DIOR_CORNERS = ("left_top", "right_top", "right_bottom", "left_bottom")
_FLAGS = {"": False, "0": False, "false": False, "1": True, "2": True, "true": True}


def xml_format(path: Path) -> str | None:
    root = _parse(path)
    if root.tag == "annotation" and root.find("object/robndbox/x_left_top") is not None:
        return "DIOR-R"
    return _FORMATS.get(root.tag)


def read_xml_labels(path: Path, size: Size) -> LabelFile:
    root = _parse(path)
    if root.tag == "hrsc_image":
        sides = "img_sizewidth", "img_sizeheight"
        shapes = [_hrsc_ship(element) for element in root.iter("hrsc_object")]
    elif root.tag == "annotation":
        sides = "size/width", "size/height"
        shapes = [_voc_object(element) for element in root.iter("object")]
    else:
        raise DataError(f"{path} holds neither Pascal VOC's, DIOR-R's nor HRSC2016's labels")
    check_size(str(path), [_number(root, tag) if _text(root, tag) else 0 for tag in sides], size)
    return LabelFile.of(shapes)


def _hrsc_ship(element: Element) -> Shape:
    """Reads one ship. Published results count every kind of ship as one class."""
    return _shape(element, "ship", _rotated_corners(element, "mbox_", "ang"))


def _rotated_corners(element: Element, prefix: str, angle: str) -> list[float]:
    box = [_number(element, prefix + part) for part in ("cx", "cy", "w", "h", angle)]
    if abs(box[4]) > 2 * math.pi:
        raise DataError(
            f"{element.get('place')}: <{prefix}{angle}> must be in radians, not {box[4]:g}"
        )
    return corners(box).ravel().tolist()


def _voc_object(element: Element) -> Shape:
    rotation = element.find("attributes/attribute[name='rotation']")
    if element.find("robndbox/cx") is not None:
        points = _rotated_corners(element, "robndbox/", "angle")
    elif element.find("robndbox") is not None:
        tags = [f"robndbox/{axis}_{corner}" for corner in _DIOR_CORNERS for axis in "xy"]
        points = [_number(element, tag) for tag in tags]
    elif rotation is not None or _text(element, "type") == "bndbox":
        # CVAT's box before its turn, or an upright one among roLabelImg's.
        x, y, u, v = (_number(element, f"bndbox/{tag}") for tag in ("xmin", "ymin", "xmax", "ymax"))
        angle = 0 if rotation is None else math.radians(_number(rotation, "value"))
        points = corners([(x + u) / 2, (y + v) / 2, u - x, v - y, angle]).ravel().tolist()
    else:
        raise DataError(
            f"{element.get('place')}: the object has no <robndbox> and no rotation; use the "
            "oriented labels"
        )
    return _shape(element, _text(element, "name"), points)


def _shape(element: Element, name: str, points: list[float]) -> Shape:
    place, flag = element.attrib["place"], _text(element, "difficult")
    if not name:
        raise DataError(f"{place}: the object has no <name>")
    if flag.lower() not in _FLAGS:
        raise DataError(f"{place}: expected 0 or 1 in <difficult>, found {flag[:40]!r}")
    return Shape(place, name, points, _FLAGS[flag.lower()])


def _text(element: Element, tag: str) -> str:
    return " ".join(element.findtext(tag, "").split())


def _number(element: Element, tag: str) -> float:
    text = _text(element, tag)
    try:
        if math.isfinite(float(text)):
            return float(text)
    except ValueError:
        pass
    raise DataError(f"{element.get('place')}: expected a number in <{tag}>, found {text[:40]!r}")


def _parse(path: Path) -> Element:
    """Tags in lower case with no prefix, each with its "file:line" as the attribute `place`."""
    builder, parser = TreeBuilder(), expat.ParserCreate()

    def plain(tag: str) -> str:
        return tag.rpartition(":")[2].lower()

    parser.StartElementHandler = lambda tag, _: builder.start(
        plain(tag), {"place": f"{path}:{parser.CurrentLineNumber}"}
    )
    parser.EndElementHandler = lambda tag: builder.end(plain(tag))
    parser.CharacterDataHandler = builder.data
    try:
        parser.Parse(path.read_bytes(), True)
    except (expat.ExpatError, ValueError, LookupError) as error:
        raise DataError(f"{path} is not valid XML: {error}") from None
    return builder.close()
