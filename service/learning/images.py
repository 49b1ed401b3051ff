"""Image files as the windows that training reads."""

from dataclasses import dataclass
from pathlib import Path

from skewbox.model.boxes import Pixels
from skewbox.service.scene.raster import Source
from skewbox.service.scene.scene import open_scene


@dataclass
class MemoryBudget:
    """How many more bytes of decoded pixels a process may keep."""

    free: int = 3 << 30


class ImageFile:
    def __init__(self, path: Path, budget: MemoryBudget) -> None:
        self._source, self._budget = Source(path, str(path)), budget
        self._pixels: Pixels | None = None
        with open_scene(self._source) as scene:
            self.width, self.height = scene.width, scene.height
            self._rescale = scene.colours.rescale

    def read(self, left: int, top: int, width: int, height: int) -> Pixels:
        if self._pixels is None:
            with open_scene(self._source, rescale=self._rescale) as scene:
                if 3 * self.width * self.height > self._budget.free:
                    return scene.read(left, top, width, height)
                self._pixels = scene.read(0, 0, self.width, self.height)
            self._budget.free -= self._pixels.nbytes
        return self._pixels[top : top + height, left : left + width]
