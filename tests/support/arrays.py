"""Training images that need no file."""

from dataclasses import dataclass

import numpy as np

from skewbox.model.errors import DataError


@dataclass
class ArrayImage:
    pixels: np.ndarray
    width: int
    height: int

    def read(self, left, top, width, height):
        assert 0 <= left < left + width <= self.width
        assert 0 <= top < top + height <= self.height
        return self.pixels[top : top + height, left : left + width]


class UnreadableImage:
    width = height = 200

    def read(self, left, top, width, height):
        raise DataError("a.png is damaged")
