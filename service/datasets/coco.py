"""COCO's JSON, with a polygon for each object."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
from pydantic import BaseModel, FiniteFloat, ValidationError

from skewbox.model.errors import DataError
from skewbox.model.structures.boxes import corners
from skewbox.service.datasets.labels import LabelFile, Shape, Size, check_size, read_text
from skewbox.service.datasets.layout import (
    IMAGE_SUFFIXES,
    Folder,
    Layout,
    Reader,
    by_key,
    split_named,
)

# NWPU VHR-10 keeps its images of nothing here, under names that its other images also have.
_BACKGROUND_FOLDER = re.compile("negative[ _]image[ _]set", re.IGNORECASE)


class _Entry(BaseModel, coerce_numbers_to_str=True, str_strip_whitespace=True):
    id: int | str

    @property
    def key(self) -> str:
        return str(self.id)


class _Image(_Entry):
    file_name: str
    width: float | None = None
    height: float | None = None


class _Category(_Entry):
    name: str


class _Attributes(BaseModel):
    # CVAT's rotated boxes, in degrees.
    rotation: FiniteFloat = 0


class _Annotation(BaseModel):
    image_id: int | str
    category_id: int | str
    segmentation: list[list[FiniteFloat]] | list[FiniteFloat] | dict[str, Any] | None = None
    bbox: list[FiniteFloat] | None = None
    iscrowd: bool | None = None
    ignore: bool | None = None
    difficult: bool | None = None
    attributes: _Attributes | None = None


class _Coco(BaseModel):
    images: list[_Image]
    categories: list[_Category]
    annotations: list[_Annotation]


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise DataError(f"{path} is not valid JSON: {error}") from None


def is_coco(content: Any) -> bool:
    return isinstance(content, dict) and {"images", "categories", "annotations"} <= content.keys()


def coco_layout(folder: Folder, files: Mapping[Path, Any]) -> Layout:
    pictures = folder.files(*IMAGE_SUFFIXES)
    background = {path for path in pictures if folder.is_in(path, _BACKGROUND_FOLDER)}
    named = by_key(pictures, lambda path: path.name)
    splits: dict[str, dict[Path, Reader | None]] = defaultdict(dict)
    for path, content in files.items():
        coco = _validate(path, content)
        shapes = _shapes_by_image(path, coco)
        split = split_named(path.stem, *folder.folders_of(path))
        for entry in coco.images:
            parts = PureWindowsPath(entry.file_name).parts or ("",)
            alike = named.get(parts[-1], [])
            alike = [image for image in alike if image.parts[-len(parts) :] == parts] or alike
            alike = [image for image in alike if image not in background] or alike
            image = folder.nearest(path, alike, split)
            if image is None:
                raise DataError(f"{path} lists {entry.file_name}, which is not in {folder.root}")
            own = splits[split or folder.split_of(image)]
            if image in own:
                raise DataError(f"{path} lists {image} a second time; name one file with --data")
            own[image] = partial(_labels, path, entry, shapes[entry.key])
    listed = {image for own in splits.values() for image in own}
    for image in sorted(background - listed):
        splits["train" if "train" in splits else folder.split_of(image)][image] = _no_labels
    return Layout("COCO", dict(splits), "list it in the JSON file")


def _validate(path: Path, content: Any) -> _Coco:
    try:
        return _Coco.model_validate(content)
    except ValidationError as error:
        first = error.errors()[0]
        place = "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in first["loc"][:3])
        raise DataError(f"{path}: {place[1:]}: {first['msg']}") from None


def _shapes_by_image(path: Path, coco: _Coco) -> dict[str, list[Shape]]:
    names = {category.key: category.name for category in coco.categories}
    shapes: dict[str, list[Shape]] = {image.key: [] for image in coco.images}
    if len(names) < len(coco.categories) or len(shapes) < len(coco.images):
        raise DataError(f"{path} gives two images, or two categories, the same id")
    for number, own in enumerate(coco.annotations):
        place, image, name = f"{path}: annotations[{number}]", own.image_id, own.category_id
        if str(image) not in shapes or not names.get(str(name)):
            raise DataError(f"{place}: image {image} or category {name} is not in the file")
        difficult = bool(own.iscrowd or own.ignore or own.difficult)
        shapes[str(image)].append(Shape(place, names[str(name)], _points(place, own), difficult))
    return shapes


def _points(place: str, annotation: _Annotation) -> Sequence[float]:
    outline, box = annotation.segmentation, annotation.bbox
    if isinstance(outline, dict):
        if not annotation.iscrowd:
            raise DataError(f"{place} is a run-length mask; export the labels as polygons")
    elif outline and (values := np.hstack(outline).tolist()):
        if len(values) % 2:
            raise DataError(f"{place}: a polygon needs pairs of numbers")
        return values
    if box is not None and len(box) == 5 and min(box[2:4]) >= 0:
        # detectron2's centre, sides, and degrees anticlockwise.
        return corners([*box[:4], -math.radians(box[4])]).ravel().tolist()
    if box is None or len(box) != 4 or min(box[2:]) < 0:
        raise DataError(f"{place} has no polygon, and no bbox of x, y, width and height")
    (x, y, w, h), degrees = box, (annotation.attributes or _Attributes()).rotation
    return corners([x + w / 2, y + h / 2, w, h, math.radians(degrees)]).ravel().tolist()


def _labels(path: Path, image: _Image, shapes: list[Shape], size: Size) -> LabelFile:
    check_size(f"{path}: {image.file_name}", (image.width or 0, image.height or 0), size)
    return LabelFile.of(shapes)


def _no_labels(size: Size) -> LabelFile:
    return LabelFile.of([])
