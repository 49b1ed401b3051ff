"""DOTA's labels: a text file for each image, with one object a line."""

import math
import re
from pathlib import Path

from skewbox.model.data.labels import LabelFile, Shape, read_lines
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
_HEADERS = ("imagesource:", "gsd:", "acquisition dates:")


def read_label_file(path: Path) -> LabelFile:
    """Reads lines of ``x1 y1 x2 y2 x3 y3 x4 y4 class [difficult]``."""
    lines = read_lines(path).items()
    return LabelFile.of(
        [_parse(place, line) for place, line in lines if not line.lower().startswith(_HEADERS)]
    )


def _parse(place: str, line: str) -> Shape:
    fields = line.split()
    try:
        points = [float(field) for field in fields[:8]]
        difficult = int(fields[9]) if len(fields) == 10 else 0
        if len(fields) in (9, 10) and all(map(math.isfinite, points)):
            # A YOLO line also has nine fields, but all are numbers, and all but one are fractions.
            is_number = re.fullmatch(r"-?\d*\.?\d+", fields[8])
            if not is_number or (fields[8].isdecimal() and max(points[1:]) > 2):
                return Shape(place, fields[8], points, difficult != 0)
            raise DataError(f"{place}: expected DOTA's labels; YOLO's need a data.yaml")
    except ValueError:
        pass
    raise DataError(
        f"{place}: expected 'x1 y1 x2 y2 x3 y3 x4 y4 class difficult', found {line[:120]!r}"
    )


def class_order(names: set[str]) -> tuple[str, ...]:
    """DOTA's own classes in their usual order, then any others alphabetically."""
    return (*(name for name in DOTA_CLASSES if name in names), *sorted(names - set(DOTA_CLASSES)))
