"""Recognises the format of a labelled data set from its files."""

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from skewbox.model.data.coco import coco_layout, is_coco, read_json
from skewbox.model.data.dota import read_label_file
from skewbox.model.data.layout import Folder, Layout, by_key, pair_by_name
from skewbox.model.data.reading import Reading
from skewbox.model.data.xml_labels import read_xml_labels, xml_format
from skewbox.model.data.yolo import read_settings, yolo_layout
from skewbox.model.errors import DataError
from skewbox.service.learning.gis import gis_layout
from skewbox.service.learning.ground import Frame
from skewbox.service.learning.layers import LAYER_SUFFIXES, is_geojson

_DOTA_FOLDER = re.compile(r"labeltxt.*|annfiles", re.IGNORECASE)
_YAML_SUFFIXES = (".yaml", ".yml")
_REMEDY = (
    "give images/ and labelTxt/ (DOTA), XML files (DIOR-R, HRSC2016), a data.yaml (YOLO-OBB), "
    "COCO's JSON, or GeoTIFFs with GeoJSON or a GeoPackage"
)


def recognise(data: Path, reading: Reading, frame_of: Callable[[Path], Frame]) -> Layout:
    """`data` is a folder, or the one file that labels the images around it."""
    if not data.exists():
        raise DataError(f"{data} does not exist; {_REMEDY}")
    is_apart = data.parent.name.lower() in ("annotations", "labels")
    folder = Folder(data if data.is_dir() else data.parents[is_apart])

    def files(*suffixes: str) -> list[Path]:
        return (
            folder.files(*suffixes) if data.is_dir() else [data] * (data.suffix.lower() in suffixes)
        )

    def dota(paths: list[Path]) -> Layout:
        return pair_by_name(folder, "DOTA", paths, lambda path, size: read_label_file(path))

    if own := [path for path in files(".txt") if folder.is_in(path, _DOTA_FOLDER)]:
        return dota(own)
    if layout := _yolo(files(*_YAML_SUFFIXES)):
        return layout
    images = folder.images()
    if not images:
        raise DataError(f"{folder.root} holds no images; {_REMEDY}")
    stems = {image.stem for image in images}
    # Vendors put metadata beside an image under its name, so the content must decide.
    if (own := [p for p in files(".xml") if p.stem in stems]) and (name := xml_format(own[0])):
        return pair_by_name(folder, name, files(".xml"), read_xml_labels)
    contents = {path: read_json(path) for path in files(".json")}
    if coco := {path: content for path, content in contents.items() if is_coco(content)}:
        return coco_layout(folder, coco)
    if layers := files(*LAYER_SUFFIXES) + [p for p, own in contents.items() if is_geojson(own)]:
        return gis_layout(
            folder, layers, frame_of, class_field=reading.class_field, class_name=reading.class_name
        )
    if data.is_file():
        raise DataError(f"{data} is not a file of labels for a whole data set; {_REMEDY}")
    if layout := _part_of_yolo(data):
        return layout
    if any(path.stem in stems for path in files(".txt")):
        return dota(files(".txt"))
    splits = by_key(images, folder.split_of)
    return Layout("no labels", {name: dict.fromkeys(own) for name, own in splits.items()}, _REMEDY)


def _yolo(paths: list[Path]) -> Layout | None:
    described = {path: own for path in paths if (own := read_settings(path)) is not None}
    usual = [path for path in described if path.stem == "data"] or list(described)
    if len(usual) > 1:
        raise DataError(f"both {usual[0]} and {usual[1]} describe data; name one with --data")
    return yolo_layout(usual[0], described[usual[0]]) if usual else None


def _part_of_yolo(data: Path) -> Layout | None:
    """For a folder such as `images/val`, below the one that has the `data.yaml`."""
    inside = data.resolve()
    if "images" not in inside.parts[-2:] and not (inside / "labels").is_dir():
        return None
    layout = _yolo([p / "data.yaml" for p in inside.parents[:2] if (p / "data.yaml").is_file()][:1])
    if layout is None:
        return None
    readers = {
        image: reader
        for own in layout.splits.values()
        for image, reader in own.items()
        if inside in image.parents
    }
    return replace(layout, splits={"": readers}) if readers else None
