"""The labels of X-AnyLabeling and LabelMe: a JSON file for each image."""

import math
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, FiniteFloat

from skewbox.model.structures.boxes import corners
from skewbox.service.core.parsing import validated
from skewbox.service.datasets.coco import read_json
from skewbox.service.datasets.labels import LabelFile, Shape, Size, check_size


class _Shape(BaseModel, str_strip_whitespace=True):
    label: str = Field(min_length=1)
    points: list[tuple[FiniteFloat, FiniteFloat]]
    shape_type: str | None = None
    difficult: bool | None = None


class _File(BaseModel):
    shapes: list[_Shape]
    width: float | None = Field(None, alias="imageWidth")
    height: float | None = Field(None, alias="imageHeight")


def is_labelme(content: Any) -> bool:
    return isinstance(content, dict) and {"shapes", "imagePath"} <= content.keys()


def read_labelme(path: Path, size: Size) -> LabelFile:
    file = validated(_File, read_json(path), path)
    check_size(str(path), [max(side or 0, 0) for side in (file.width, file.height)], size)
    return LabelFile.of(
        [
            Shape(f"{path}: shapes[{number}]", shape.label, _outline(shape), bool(shape.difficult))
            for number, shape in enumerate(file.shapes)
        ]
    )


def _outline(shape: _Shape) -> Any:
    """Returns no points for a point or a line, which is then listed as having no area."""
    if shape.shape_type in ("point", "points", "line", "linestrip"):
        return []
    if len(shape.points) != 2:
        return shape.points
    (x, y), (u, v) = shape.points
    if shape.shape_type == "circle":
        diameter = 2 * math.dist(*shape.points)
        return corners([x, y, diameter, diameter, 0])
    return [(x, y), (u, y), (u, v), (x, v)]
