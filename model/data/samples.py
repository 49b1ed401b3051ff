"""Labelled images and their classes, whatever format they came in."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Protocol, Self

import numpy as np

from skewbox.model.structures.boxes import Flags, Floats, Ints, Pixels
from skewbox.model.structures.iou import iou_matrix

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

# Boxes that a model wrongly reports, by the place of their image in its set.
FalseAlarms = dict[int, list[list[float]]]


def class_key(name: str) -> str:
    """Normalises a name, so that `Storage Tank` and `storage_tank` are one class."""
    return re.sub(r"[\s_-]", "", name).casefold()


def match_classes(names: Iterable[str], classes: Sequence[str]) -> dict[str, int]:
    """The place in `classes` of each name that has one."""
    exact = {name: i for i, name in enumerate(classes)}
    loose = {class_key(name): i for name, i in exact.items()}
    places = {name: exact.get(name, loose.get(class_key(name))) for name in set(names)}
    return {name: place for name, place in places.items() if place is not None}


def class_order(names: set[str]) -> tuple[str, ...]:
    """Sorts DOTA's own classes in their usual order, then any others alphabetically."""
    return (*(name for name in DOTA_CLASSES if name in names), *sorted(names - set(DOTA_CLASSES)))


class WindowedImage(Protocol):
    """Anything that reads a window as uint8 RGB."""

    @property
    def width(self) -> int: ...

    @property
    def height(self) -> int: ...

    def read(self, left: int, top: int, width: int, height: int) -> Pixels:
        """The (height, width, 3) pixels of a window that lies within the image."""
        ...


@dataclass(frozen=True)
class Objects:
    """Boxes (N, 5) and class indices (N,). A difficult one is neither positive nor background."""

    boxes: Floats
    labels: Ints
    difficult: Flags
    # Boxes that only enclose their object, and say nothing of its shape. By default, none.
    upright: Flags = field(default_factory=lambda: np.zeros((), bool))

    def __post_init__(self) -> None:
        object.__setattr__(self, "upright", np.full(len(self), self.upright))

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        return cls(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, chosen: Ints | Flags) -> Self:
        return type(self)(*(column[chosen] for column in vars(self).values()))


@dataclass(frozen=True)
class LabelledImage:
    name: str
    image: WindowedImage
    objects: Objects
    # (N, 5) boxes that the starting model reports where there is no such object.
    false_alarms: Floats = field(default_factory=lambda: np.empty((0, 5)))


@dataclass(frozen=True)
class TrainingSet:
    """Images that were labelled by the same rules. Classes are indices of the model's."""

    images: Sequence[LabelledImage]
    # Its share of the crops, relative to the other sets'.
    weight: float = 1.0
    # Classes that are neither objects nor background here.
    unlabelled: tuple[int, ...] = ()
    # So is any object that is shorter than this, in pixels.
    min_length: float = 0.0
    # Classes with no heading, whose boxes stay upright when an image is turned.
    round_classes: tuple[int, ...] = ()
    # The range of enlargement, in place of the augmentation's.
    scales: tuple[float, float] | None = None


def too_short_to_label(boxes: Floats, labelled: Floats, min_length: float) -> Flags:
    """Which boxes may be objects that a set leaves out. One centred on a labelled box is a part."""
    short = boxes[:, 2] < min_length
    if short.any():
        centres = boxes[short] * [1, 1, 0, 0, 0] + [0, 0, 0.01, 0.01, 0]
        short[short] = ~iou_matrix(centres, labelled).any(axis=1)
    return short
