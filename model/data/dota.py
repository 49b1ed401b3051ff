"""DOTA folders: `images/` beside `labelTxt/`, with one object a line."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from skewbox.model.boxes import Flags, Floats, enclosing_boxes
from skewbox.model.data.labelled import Objects
from skewbox.model.errors import DataError

DOTA_CLASSES = (
    "plane",
    "baseball-diamond",
    "bridge",
    "ground-track-field",
    "small-vehicle",
    "large-vehicle",
    "ship",
    "tennis-court",
    "basketball-court",
    "storage-tank",
    "soccer-ball-field",
    "roundabout",
    "harbor",
    "swimming-pool",
    "helicopter",
)
IMAGE_SUFFIXES = {".bmp", ".jp2", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}
_HEADERS = ("imagesource:", "gsd:")
_MIN_SIDE = 1e-3


@dataclass(frozen=True)
class LabelFile:
    boxes: Floats
    names: list[str]
    difficult: Flags
    # "file:line" of each object that was left out for having no area.
    dropped: list[str]

    def objects(self, classes: Sequence[str]) -> Objects:
        """The objects whose class is one of `classes`."""
        index = {name: i for i, name in enumerate(classes)}
        labels = np.array([index.get(name, -1) for name in self.names], dtype=np.int64)
        return Objects(self.boxes, labels, self.difficult)[labels >= 0]


def read_label_file(path: Path) -> LabelFile:
    """Reads lines of ``x1 y1 x2 y2 x3 y3 x4 y4 class [difficult]``."""
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise DataError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    rows = {
        f"{path}:{number}": line
        for number, line in enumerate(lines, start=1)
        if line.strip() and not line.strip().lower().startswith(_HEADERS)
    }
    parsed = [_parse_object(place, line) for place, line in rows.items()]
    boxes = enclosing_boxes([points for points, _, _ in parsed])
    usable = boxes[:, 3] >= _MIN_SIDE
    return LabelFile(
        boxes=boxes[usable],
        names=[name for (_, name, _), keep in zip(parsed, usable, strict=True) if keep],
        difficult=np.array([difficult for _, _, difficult in parsed], dtype=bool)[usable],
        dropped=[place for place, keep in zip(rows, usable, strict=True) if not keep],
    )


def _parse_object(place: str, line: str) -> tuple[list[float], str, bool]:
    fields = line.split()
    try:
        points = [float(field) for field in fields[:8]]
        difficult = int(fields[9]) if len(fields) == 10 else 0
        # A YOLO line also has nine fields, but ends in a fraction.
        named = len(fields) in (9, 10) and not re.fullmatch(r"-?\d*\.\d+", fields[8])
        if named and all(map(math.isfinite, points)):
            return points, fields[8], difficult != 0
    except ValueError:
        pass
    raise DataError(
        f"{place}: expected 'x1 y1 x2 y2 x3 y3 x4 y4 class difficult', found {line.strip()[:120]!r}"
    )


def is_dota_folder(folder: Path) -> bool:
    return (folder / "images").is_dir() and (folder / "labelTxt").is_dir()


def read_dota_folder(folder: Path) -> dict[Path, LabelFile]:
    """Each image's labels. An empty label file marks background; a missing one is an error."""
    if not is_dota_folder(folder):
        raise DataError(f"{folder} is not a DOTA folder: it needs images/ and labelTxt/")
    images = sorted(
        path
        for path in (folder / "images").iterdir()
        if path.suffix.lower() in IMAGE_SUFFIXES and not path.name.startswith(".")
    )
    if not images:
        raise DataError(f"{folder / 'images'} holds no images")
    labels = {}
    for image in images:
        label_path = folder / "labelTxt" / f"{image.stem}.txt"
        if not label_path.is_file():
            raise DataError(f"{image} has no labels: add {label_path}, empty if it shows no object")
        labels[image] = read_label_file(label_path)
    return labels


def folder_of(labels: Mapping[Path, LabelFile]) -> Path:
    """The folder that `read_dota_folder` was given."""
    return next(iter(labels)).parents[1]


def class_order(names: set[str]) -> tuple[str, ...]:
    """DOTA's own classes in their usual order, then any others alphabetically."""
    return (*(name for name in DOTA_CLASSES if name in names), *sorted(names - set(DOTA_CLASSES)))
