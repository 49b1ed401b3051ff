"""One image's labels, whatever format they came in."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import shapely
import yaml
from numpy.typing import ArrayLike

from skewbox.model.data.samples import Objects, class_key, match_classes
from skewbox.model.errors import DataError
from skewbox.model.structures.boxes import Flags, Floats, corners, enclosing_boxes

# An object with less of itself in the labelled area is difficult.
_MIN_SHARE_INSIDE = 0.7
_MIN_SIDE = 1e-3
_MAX_SIZE_ERROR = 0.05

# An image's width and height.
Size = tuple[int, int]


class Shape(NamedTuple):
    # The file and the line or feature, for messages.
    place: str
    name: str
    # Any number of (x, y) pixel positions.
    points: ArrayLike
    difficult: bool = False


class Dropped(NamedTuple):
    place: str
    reason: str


@dataclass(frozen=True)
class LabelFile:
    # (N, 4, 2) pixel positions. Each object is the smallest rectangle round its four.
    outlines: Floats
    names: list[str]
    difficult: Flags
    places: list[str]
    dropped: list[Dropped] = field(default_factory=list)
    # The part of the image that was labelled. None is all of it.
    area: shapely.Geometry | None = None
    # Metres a pixel, where the file states them.
    gsd: float | None = None

    @classmethod
    def of(cls, shapes: Sequence[Shape], aspect: ArrayLike = 1.0) -> Self:
        """Times `aspect`, pixels are square."""
        marks = {name for name in {shape.name for shape in shapes} if marks_area(name)}
        objects = [shape for shape in shapes if shape.name not in marks]
        areas = [_polygon(shape) for shape in shapes if shape.name in marks]
        labels = cls(
            _quadrilaterals(objects, np.asarray(aspect)),
            [shape.name for shape in objects],
            np.array([shape.difficult for shape in objects], bool),
            [shape.place for shape in objects],
            area=shapely.union_all(areas) if areas else None,
        )
        return labels.without(labels.boxes[:, 3] < _MIN_SIDE, "with no area")

    @cached_property
    def boxes(self) -> Floats:
        return enclosing_boxes(self.outlines)

    @cached_property
    def polygons(self) -> np.ndarray:
        return shapely.polygons(corners(self.boxes))

    @property
    def clear_names(self) -> list[str]:
        """The class of each object that is not difficult."""
        return list(compress(self.names, ~self.difficult))

    def objects(self, classes: Sequence[str], scale: ArrayLike = 1.0) -> Objects:
        """The objects whose class is one of `classes`, in the image stretched by `scale`."""
        index = match_classes(self.names, classes)
        labels = np.array([index.get(name, -1) for name in self.names], dtype=np.int64)
        boxes = enclosing_boxes(self.outlines * np.asarray(scale))
        return Objects(boxes, labels, self.difficult)[labels >= 0]

    def without(self, unwanted: Flags, reason: str | None = None) -> Self:
        """Removes some labels. With a `reason`, they are listed as dropped."""
        if not unwanted.any():
            return self
        dropped = [Dropped(p, reason) for p in compress(self.places, unwanted)] if reason else []
        return replace(
            self,
            outlines=self.outlines[~unwanted],
            names=list(compress(self.names, ~unwanted)),
            difficult=self.difficult[~unwanted],
            places=list(compress(self.places, ~unwanted)),
            dropped=self.dropped + dropped,
        )

    def within(self, area: shapely.Geometry, reason: str | None = None) -> Self:
        """Keeps the labels in `area`. What its edge cuts deeply becomes difficult."""
        shapely.prepare(area)
        inside = shapely.contains(area, self.polygons).astype(float)
        cut = shapely.intersects(area, self.polygons) & (inside == 0)
        edge = self.polygons[cut]
        inside[cut] = shapely.area(shapely.intersection(edge, area)) / shapely.area(edge)
        difficult = self.difficult | (inside < _MIN_SHARE_INSIDE)
        return replace(self, difficult=difficult, area=area).without(inside == 0, reason)


def marks_area(name: str) -> bool:
    return class_key(name).removesuffix("s") in ("labelledarea", "labeledarea")


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise DataError(f"{path} is not UTF-8 text; save it as UTF-8") from None


def read_yaml(path: Path) -> Any:
    """Every value stays text, so that classes called `no` or `007` keep their names."""
    try:
        return yaml.load(read_text(path), yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise DataError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None


def read_lines(path: Path) -> dict[str, str]:
    """Each line that is not blank, by its "file:line"."""
    lines = enumerate(read_text(path).splitlines(), start=1)
    return {f"{path}:{number}": line.strip() for number, line in lines if line.strip()}


def check_size(place: str, stated: Sequence[float], size: Size) -> None:
    """Refuses labels for an image of another size. A side of zero is one that they do not state."""
    if any(a and abs(a - b) > _MAX_SIZE_ERROR * b for a, b in zip(stated, size, strict=True)):
        raise DataError(
            f"{place} is for an image of {stated[0]:g}×{stated[1]:g} pixels, but the image has "
            f"{size[0]}×{size[1]}; use the image that was labelled"
        )


def _polygon(shape: Shape) -> shapely.Geometry:
    points = np.reshape(shape.points, (-1, 2))
    if len(points) < 3 or not shapely.Polygon(points).is_valid:
        raise DataError(f"{shape.place}: a labelled area needs its corners in order round it")
    return shapely.Polygon(points)


def _quadrilaterals(shapes: Sequence[Shape], aspect: Floats) -> Floats:
    outlines = np.zeros((len(shapes), 4, 2))
    for outline, shape in zip(outlines, shapes, strict=True):
        points = np.reshape(shape.points, (-1, 2))
        if len(points) == 4:
            outline[:] = points
        elif len(points) > 2:
            rectangle = shapely.oriented_envelope(shapely.linestrings(points * aspect))
            if rectangle.area > 0:
                outline[:] = shapely.get_coordinates(rectangle)[:4] / aspect
    return outlines
