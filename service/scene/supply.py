"""The pixels of a plan's blocks. Coarse ones are made from finer ones, so a file is read once."""

from collections import OrderedDict

import numpy as np
from numba import njit

from skewbox.model.boxes import Pixels
from skewbox.service.scene.plan import Plan
from skewbox.service.scene.tiling import REDUCTION, Rectangle

_KEPT_BYTES = 96 << 20

# A reduced block, and where it lies on the next level.
_Reduced = tuple[Rectangle, Pixels] | None


class Supply:
    """A block's pixels are the same whichever blocks were read before it."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._parts = {part for block in plan.blocks for part in block.parts}
        self._kept: OrderedDict[int, _Reduced] = OrderedDict()
        self._kept_bytes = 0

    def read(self, index: int) -> Pixels | None:
        """None where the file stores nothing."""
        block, window = self._plan.blocks[index], self._plan.window
        if block.level:
            pixels = self._assemble(block.area, block.parts)
        else:
            pixels = self._plan.view.read_stored(block.area.moved(window.left, window.top))
        if index in self._parts and index not in self._kept:
            self._keep(index, None if pixels is None else _reduce(pixels, block.area))
        return pixels

    def _assemble(self, area: Rectangle, parts: tuple[int, ...]) -> Pixels | None:
        pixels = None
        for part in parts:
            if part not in self._kept:
                self.read(part)
            self._kept.move_to_end(part)
            if reduced := self._kept[part]:
                place, small = reduced
                if pixels is None:
                    pixels = np.zeros((area.height, area.width, 3), np.uint8)
                shared = area.intersection(place)
                pixels[shared.slices_in(area)] = small[shared.slices_in(place)]
        return pixels

    def _keep(self, index: int, reduced: _Reduced) -> None:
        while self._kept_bytes > _KEPT_BYTES:
            if oldest := self._kept.popitem(last=False)[1]:
                self._kept_bytes -= oldest[1].nbytes
        self._kept[index] = reduced
        self._kept_bytes += reduced[1].nbytes if reduced else 0


def _reduce(pixels: Pixels, area: Rectangle) -> tuple[Rectangle, Pixels]:
    place = area.reduced()
    rows, columns = Rectangle(*(REDUCTION * n for n in place)).slices_in(area)
    flat = np.ascontiguousarray(pixels).reshape(area.height, -1)
    small = np.empty((place.height, place.width * 3), np.uint8)
    _average(flat, rows.start, 3 * columns.start, small)
    return place, small.reshape(place.height, place.width, 3)


@njit(cache=True, nogil=True)
def _average(rows: Pixels, top: int, left: int, small: Pixels) -> None:
    """Each value of `small` becomes the mean of a square of interleaved RGB pixels."""
    sums = np.empty(REDUCTION * small.shape[1], np.uint16)
    for y in range(len(small)):
        sums[:] = 0
        for row in range(top + REDUCTION * y, top + REDUCTION * (y + 1)):
            line = rows[row, left:]
            for i in range(len(sums)):
                sums[i] += line[i]
        for x in range(small.shape[1] // 3):
            for channel in range(3):
                total = REDUCTION**2 // 2
                for step in range(REDUCTION):
                    total += sums[3 * (REDUCTION * x + step) + channel]
                small[y, 3 * x + channel] = total // REDUCTION**2
