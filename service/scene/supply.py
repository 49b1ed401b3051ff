"""The pixels of a plan's blocks. Coarse ones are made from finer ones, so a file is read once."""

from collections import OrderedDict
from collections.abc import Generator, Sequence
from contextlib import closing

import numpy as np
from numba import njit

from skewbox.model.boxes import Pixels
from skewbox.service.scene.plan import Plan
from skewbox.service.scene.readers import read_ahead
from skewbox.service.scene.tiling import Block, Rectangle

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

    def read(self, indices: Sequence[int], streams: int) -> Generator[Pixels | None, None, None]:
        """Each block's pixels, or None where the file stores nothing."""
        blocks, window = self._plan.blocks, self._plan.window
        areas = [blocks[i].area.moved(*window[:2]) for i in indices if not blocks[i].level]
        with closing(read_ahead(self._plan, areas, streams)) as finest:
            for index in indices:
                block = blocks[index]
                pixels = self._assemble(block, streams) if block.level else next(finest)
                if index in self._parts and index not in self._kept:
                    finer, coarser = self._plan.levels.factors[block.level :][:2]
                    self._keep(index, reduce_pixels(pixels, block.area, coarser // finer))
                yield pixels

    def _assemble(self, block: Block, streams: int) -> Pixels | None:
        area, pixels = block.area, None
        for part in block.parts:
            if part not in self._kept:
                (_,) = self.read([part], streams)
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


def reduce_pixels(pixels: Pixels | None, area: Rectangle, factor: int) -> _Reduced:
    if pixels is None:
        return None
    place = area.reduced(factor)
    rows, columns = Rectangle(*(factor * n for n in place)).slices_in(area)
    flat = np.ascontiguousarray(pixels).reshape(area.height, -1)
    small = np.empty((place.height, place.width * 3), np.uint8)
    _average(flat, rows.start, 3 * columns.start, (0,) * factor, small)
    return place, small.reshape(place.height, place.width, 3)


@njit(cache=True, nogil=True)
def _average(rows: Pixels, top: int, left: int, side: tuple[int, ...], small: Pixels) -> None:
    """Each value of `small` becomes the mean of a square of interleaved RGB pixels.

    The square's side is the length of a tuple, which numba compiles as a constant.
    """
    factor = len(side)
    sums = np.empty(factor * small.shape[1], np.uint16)
    for y in range(len(small)):
        sums[:] = 0
        for row in range(top + factor * y, top + factor * (y + 1)):
            line = rows[row, left:]
            for i in range(len(sums)):
                sums[i] += line[i]
        for x in range(small.shape[1] // 3):
            for channel in range(3):
                total = factor * factor // 2
                for step in range(factor):
                    total += sums[3 * (factor * x + step) + channel]
                small[y, 3 * x + channel] = total // (factor * factor)
