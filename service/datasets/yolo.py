"""Ultralytics' YOLO-OBB data sets: a YAML file that names the classes and each split's images."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from skewbox.model.errors import DataError
from skewbox.service.datasets.labels import LabelFile, Shape, Size, read_lines, read_yaml
from skewbox.service.datasets.layout import IMAGE_SUFFIXES, Folder, Layout, Reader

# A corner may hang over the image's edge, but one this far out is in pixels.
_MAX_FRACTION = 3


def read_settings(path: Path) -> dict[str, Any] | None:
    """Reads a data set's YAML file. It returns None for one that describes no data set."""
    settings = read_yaml(path)
    return settings if isinstance(settings, dict) and "names" in settings else None


def yolo_layout(path: Path, settings: Mapping[str, Any]) -> Layout:
    names, splits = _class_names(path, settings["names"]), {}
    for split in ("train", "val", "test"):
        entries = settings.get(split) or []
        listed = entries if isinstance(entries, list) else [entries]
        found = [_locate(path, str(settings.get("path", "")), str(entry)) for entry in listed]
        # Data sets often come without a split that their file names, but not without part of one.
        if any(found) and None in found:
            raise DataError(f"{path}: {split} names {listed[found.index(None)]}, which is missing")
        if images := [image for place in found if place for image in _images(place)]:
            splits[split] = _readers(images, names)
    # Ultralytics insists on a val, so people who have none name the training images again.
    if "train" in splits and splits["train"].keys() == splits.get("val", {}).keys():
        del splits["val"]
    if not splits:
        raise DataError(f"{path} names no images that exist; check its path, train and val")
    return Layout("YOLO-OBB", splits, "add {stem}.txt to labels/, beside images/")


def read_yolo_labels(path: Path, names: Mapping[int, str], size: Size) -> LabelFile:
    """Reads lines of ``class x1 y1 x2 y2 x3 y3 x4 y4``, in fractions of the image's sides."""
    shapes = []
    for place, line in read_lines(path).items() if path.is_file() else ():
        try:
            number, *values = map(float, line.split())
            points = np.reshape(values, (4, 2))
        except ValueError:
            raise DataError(
                f"{place}: expected 'class x1 y1 x2 y2 x3 y3 x4 y4', found {line[:120]!r}"
            ) from None
        if number not in names:
            raise DataError(f"{place}: the data set's names have no class {number:g}")
        if not (np.abs(points) <= _MAX_FRACTION).all():
            raise DataError(f"{place}: coordinates must be fractions of the image's sides")
        shapes.append(Shape(place, names[int(number)], points * size))
    return LabelFile.of(shapes)


def _class_names(path: Path, names: Any) -> dict[int, str]:
    try:
        pairs = enumerate(names) if isinstance(names, list) else names.items()
        numbered = {int(number): name.strip() for number, name in pairs}
        if all(numbered.values()):
            return numbered
    except (AttributeError, ValueError):
        pass
    raise DataError(f"{path}: names must be a list of class names, or map numbers to them")


def _locate(path: Path, root: str, entry: str) -> Path | None:
    """Finds an entry's path.

    `root` is often from another machine, and Roboflow starts each entry with a stray `../`.
    """
    root, entry = root.replace("\\", "/"), entry.replace("\\", "/")
    places = [path.parent / root / entry, path.parent / entry]
    if entry.startswith("../"):
        places.insert(0, path.parent / entry[3:])
    return next((place for place in places if place.exists()), None)


def _images(place: Path) -> list[Path]:
    if place.is_dir():
        return Folder(place).files(*IMAGE_SUFFIXES)
    return [place.parent / line.replace("\\", "/") for line in read_lines(place).values()]


def _readers(images: list[Path], names: Mapping[int, str]) -> dict[Path, Reader | None]:
    """Pairs images with their labels.

    An image with no label file is background, as in Ultralytics, unless none has one.
    """
    files = {image: _label_path(image) for image in images}
    if not any(path.is_file() for path in files.values()):
        return dict.fromkeys(images)
    return {image: partial(read_yolo_labels, path, names) for image, path in files.items()}


def _label_path(image: Path) -> Path:
    beside = image.with_suffix(".txt")
    folder = next((parent for parent in image.parents if parent.name == "images"), None)
    if folder is None or beside.is_file():
        return beside
    return folder.with_name("labels") / beside.relative_to(folder)
