"""Labelled images, whatever format they came in."""

from dataclasses import dataclass
from typing import Protocol, Self

from skewbox.model.boxes import Flags, Floats, Ints, Pixels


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

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, chosen: Ints | Flags) -> Self:
        return type(self)(self.boxes[chosen], self.labels[chosen], self.difficult[chosen])


@dataclass(frozen=True)
class LabelledImage:
    name: str
    image: Image
    objects: Objects
