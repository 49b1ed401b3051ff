"""Ultralytics' YOLO-OBB data sets: a YAML file that names the classes and each split's images."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from skewbox.model.errors import DataError
from skewbox.service.datasets.labels import Dropped, LabelFile, Shape, Size, read_lines, read_yaml
from skewbox.service.datasets.layout import (
    IMAGE_SUFFIXES,
    Folder,
    Layout,
    Reader,
    by_key,
    plain_stem,
)

# A corner may hang over the image's edge, but one this far out is in pixels.
_MAX_FRACTION = 3
_SPLIT_KEYS = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}


def read_settings(path: Path) -> dict[str, Any] | None:
    """Reads a data set's YAML file. It returns None for one that describes no data set."""
    settings = read_yaml(path)
    return settings if isinstance(settings, dict) and {"names", "nc"} & settings.keys() else None


def yolo_layout(path: Path, settings: Mapping[str, Any]) -> Layout:
    places: dict[str, list[Path]] = defaultdict(list)
    missing = {}
    for key, entries in settings.items():
        if not (entries and (split := _SPLIT_KEYS.get(key.lower()))):
            continue
        listed = entries if isinstance(entries, list) else [entries]
        found = [_locate(path, str(settings.get("path", "")), str(entry)) for entry in listed]
        if None in found:
            missing[split] = f"{path}: {key} names {listed[found.index(None)]}, which is missing"
            # Data sets often come without a split that their file names. This one has it.
            folder = Folder(path.parent)
            if any(found) or split in map(folder.split_of, folder.files(*IMAGE_SUFFIXES)):
                raise DataError(missing[split])
        places[split] += [image for place in found if place for image in _images(place)]
    splits = {split: images for split, images in places.items() if images}
    # Ultralytics insists on a val, so people who have none name the training images again.
    if "train" in splits and set(splits["train"]) == set(splits.get("val", ())):
        del splits["val"]
    if not splits:
        raise DataError(f"{path} names no images that exist; check its path, train and val")
    return replace(_layout(splits, _class_names(path, settings)), missing=missing)


def listed_classes_layout(folder: Folder, classes: Path) -> Layout:
    """Reads Label Studio's export, which lists its classes in `classes.txt` and has no YAML."""
    names = dict(enumerate(read_lines(classes).values()))
    return _layout(by_key(folder.images(), folder.split_of), names)


def read_yolo_labels(path: Path, names: Mapping[int, str], size: Size) -> LabelFile:
    """Reads lines of ``class x1 y1 x2 y2 x3 y3 x4 y4``, or polygons, in fractions of the sides."""
    shapes = []
    for place, line in read_lines(path).items() if path.is_file() else ():
        try:
            number, *values = map(float, line.split())
            # Three points or more make a polygon, which an upright box's four numbers do not.
            points = np.reshape(values, (max(len(values) // 2, 3), 2))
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


def _class_names(path: Path, settings: Mapping[str, Any]) -> dict[int, str]:
    try:
        # As Ultralytics names them.
        names = settings.get("names") or [f"class_{i}" for i in range(int(settings["nc"]))]
        pairs = enumerate(names) if isinstance(names, list) else names.items()
        numbered = {int(number): name.strip() for number, name in pairs}
        if all(numbered.values()):
            return numbered
    except (AttributeError, ValueError, TypeError, KeyError):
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
    lines = [line.replace("\\", "/") for line in read_lines(place).values()]
    # CVAT starts each line with a folder that its archive lacks.
    stray = "" if (place.parent / "data").is_dir() else "data/"
    return [place.parent / line.removeprefix(stray) for line in lines]


def _layout(splits: Mapping[str, list[Path]], names: Mapping[int, str]) -> Layout:
    """Pairs images with their labels.

    An image with no label file is background, as in Ultralytics, unless none of its split has one.
    """
    usual = {image: _label_path(image) for images in splits.values() for image in images}
    folders = {path.parent for path in usual.values()}
    texts = sorted(path for folder in folders for path in folder.glob("*.txt"))
    alike = {(path.parent, plain_stem(path)): path for path in texts}
    files = {
        image: path if path.is_file() else alike.get((path.parent, plain_stem(path)), path)
        for image, path in usual.items()
    }
    readers: dict[str, dict[Path, Reader | None]] = {
        split: {image: partial(read_yolo_labels, files[image], names) for image in images}
        if any(files[image].is_file() for image in images)
        else dict.fromkeys(images)
        for split, images in splits.items()
    }
    used = set(files.values())
    orphans = [
        p for p in texts if p not in used and p.stem.lower() not in ("classes", *_SPLIT_KEYS)
    ]
    dropped = [Dropped(str(path), "with no image") for path in orphans]
    return Layout("YOLO-OBB", readers, "add {stem}.txt to labels/, beside images/", dropped)


def _label_path(image: Path) -> Path:
    beside = image.with_suffix(".txt")
    folder = next((parent for parent in image.parents if parent.name == "images"), None)
    if folder is None or beside.is_file():
        return beside
    return folder.with_name("labels") / beside.relative_to(folder)
