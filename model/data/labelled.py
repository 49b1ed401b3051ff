"""Labelled images, whatever format they came in."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol, Self

import numpy as np

from skewbox.model.boxes import Flags, Floats, Ints, Pixels
from skewbox.model.overlap import iou_matrix

# Boxes that a model wrongly reports, by the place of their image in its set.
FalseAlarms = dict[int, list[list[float]]]


class Image(Protocol):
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
    image: Image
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
    # In place of the augmentation's.
    scales: tuple[float, float] | None = None


def too_short_to_label(boxes: Floats, labelled: Floats, min_length: float) -> Flags:
    """Which boxes may be objects that a set leaves out. One centred on a labelled box is a part."""
    short = boxes[:, 2] < min_length
    if short.any():
        centres = boxes[short] * [1, 1, 0, 0, 0] + [0, 0, 0.01, 0.01, 0]
        short[short] = ~iou_matrix(centres, labelled).any(axis=1)
    return short
