"""DOTA's labels: a text file for each image, with one object a line."""

import math
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from skewbox.model.errors import DataError
from skewbox.service.datasets.labels import LabelFile, Shape, read_lines

_HEADERS = ("imagesource:", "acquisition dates:")
_UNKNOWN = ("", "null", "none", "nan", "unknown")


def read_label_file(path: Path) -> LabelFile:
    """Reads lines of ``x1 y1 x2 y2 x3 y3 x4 y4 class [difficult]``, and a ``gsd:`` line."""
    shapes, gsd = [], None
    for place, line in read_lines(path).items():
        if line.lower().startswith("gsd:"):
            gsd = _parse_gsd(place, line)
        elif not line.lower().startswith(_HEADERS):
            shapes.append(_parse(place, line))
    return replace(LabelFile.of(shapes), gsd=gsd)


def _parse_gsd(place: str, line: str) -> float | None:
    value = line.partition(":")[2].strip().lower()
    if value in _UNKNOWN:
        return None
    with suppress(ValueError):
        if 0 <= (gsd := float(value)) < 1e5:
            return gsd if gsd >= 1e-4 else None
    raise DataError(f"{place}: expected metres a pixel, as in 'gsd:0.5', found {line[:120]!r}")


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
