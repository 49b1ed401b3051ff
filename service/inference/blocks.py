"""Runs a plan's blocks: reads each one's tiles while the model runs on earlier ones.

A block's result depends only on the plan and the model, so blocks are also the unit in which jobs
are checkpointed and distributed.
"""

import io
from collections import OrderedDict, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Self

import numpy as np
from numba import njit

from skewbox.export.runtimes.base import TileResult
from skewbox.model.config import SCORE_FLOOR
from skewbox.model.host import usable_cores
from skewbox.model.structures.boxes import Pixels
from skewbox.model.structures.detections import Detections
from skewbox.model.structures.nms import rotated_nms
from skewbox.service.inference.batcher import TileQueue
from skewbox.service.inference.merging import join_tiles, merge, place
from skewbox.service.inference.plan import Plan
from skewbox.service.inference.scales import Levels
from skewbox.service.inference.tiling import REDUCTION, Block, Rectangle, Tile, subdivide
from skewbox.service.io.gdal import HandleThread
from skewbox.service.raster.reader import SceneReader, open_scene

_MAX_READERS = 8
# One reader feeds about this many cores that run a model.
_CORES_A_READER = 8
# Each reader opens the file for itself, which fewer blocks would not repay.
_MIN_BLOCKS = 8

_KEPT_BYTES = 96 << 20

# A reduced block, and where it lies on the next level.
_Reduced = tuple[Rectangle, Pixels] | None

_MAX_SUBDIVISIONS = 2
_NOTHING = TileResult(Detections.join([]), crowded=False)


def read_ahead(
    plan: Plan, areas: Sequence[Rectangle], streams: int
) -> Generator[Pixels | None, None, None]:
    """Reads areas of the resampled scene in order, on the cores that `streams` leave free."""

    def read(area: Rectangle, scene: SceneReader) -> Pixels | None:
        (left, top), (width, height) = np.reshape(area, (2, 2)) * plan.scaling.pixel_size
        if not scene.stores(left, top, width, height):
            return None
        return scene.read(left, top, width, height, (area.height, area.width))

    cores, scene = usable_cores(), plan.scene
    count = min(max(cores // _CORES_A_READER, cores - streams + 1), _MAX_READERS)
    if count < 2 or len(areas) < _MIN_BLOCKS or not scene.is_cheap_to_reopen:
        yield from (read(area, scene) for area in areas)
        return
    reopen = partial(open_scene, scene.source, bands=scene.bands, rescale=scene.rescale)
    with ExitStack() as stack:
        readers = deque(
            stack.enter_context(closing(HandleThread[SceneReader]("reader"))) for _ in range(count)
        )
        ahead: deque[Future[Pixels | None]] = deque()
        for previous, area in zip([areas[0], *areas], areas, strict=False):
            # Areas side by side share their strips, which one reader decodes once.
            if area.top != previous.top or not scene.is_striped:
                readers.rotate()
            ahead.append(readers[0].submit(None, reopen, partial(read, area)))
            if len(ahead) > 2 * count:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()


class BlockReader:
    """Reads blocks' pixels, which are the same whichever blocks were read before."""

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
                    self._keep(index, reduce_pixels(pixels, block.area))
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


def reduce_pixels(pixels: Pixels | None, area: Rectangle) -> _Reduced:
    if pixels is None:
        return None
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
                small[y, 3 * x + channel] = total // (REDUCTION**2)


@dataclass(frozen=True)
class BlockResult:
    # The boxes, in the pixels of the block's own level.
    detections: Detections
    tiles_run: int
    # Tiles that may hold more objects than were found.
    crowded: list[Rectangle]

    def to_bytes(self) -> bytes:
        found, extents = self.detections, self.detections.columns["cut_by"]
        arrays = found.boxes, found.scores, found.labels, extents, self.tiles_run, self.crowded
        buffer = io.BytesIO()
        for array in arrays:
            np.save(buffer, np.asarray(array), allow_pickle=False)
        return buffer.getvalue()

    @classmethod
    def from_bytes(cls, stored: bytes) -> Self:
        buffer = io.BytesIO(stored)
        boxes, scores, labels, extents, tiles_run, crowded = (np.load(buffer) for _ in range(6))
        found = Detections(boxes, scores, labels, {"cut_by": extents})
        return cls(found, int(tiles_run), [Rectangle(*area) for area in crowded.tolist()])


class BlockRunner:
    """Runs blocks. Use one for all of a plan's blocks in a thread, since it remembers pixels."""

    def __init__(self, plan: Plan, batcher: TileQueue) -> None:
        self._plan, self._batcher, self._reader = plan, batcher, BlockReader(plan)

    def blocks(
        self, indices: Iterable[int], on_tile: Callable[[], None] = lambda: None
    ) -> Generator[BlockResult, None, None]:
        """The result of each of the plan's blocks at `indices`. `on_tile` may raise to stop."""
        plan, indices = self._plan, list(indices)
        blocks = [plan.blocks[index] for index in indices]
        with (
            closing(self._reader.read(indices, self._batcher.runtime.streams)) as supplied,
            closing(self._results(_cut(blocks, supplied, plan.levels))) as results,
        ):
            for block in blocks:
                parts, tiles_run, crowded = [], 0, []
                for tile, pixels, result in islice(results, len(block.tiles)):
                    tiles_run += result is not _NOTHING
                    # The other levels are for large objects, which no cap cuts.
                    if block.level in plan.levels.first:
                        result, reruns = self._retile(tile, pixels, result, _MAX_SUBDIVISIONS)
                        tiles_run += reruns
                        crowded += [tile.area] * result.crowded
                    if len(found := result.detections):
                        found = found[plan.levels.reported(found, block.level)]
                        parts.append(place(found, tile, plan.min_scores, block.level))
                    on_tile()
                yield BlockResult(join_tiles(parts), tiles_run, crowded)

    def _results(
        self, tiles: Iterable[tuple[Tile, Pixels | None]]
    ) -> Generator[tuple[Tile, Pixels | None, TileResult], None, None]:
        pending: deque[tuple[Tile, Pixels | None, Future[TileResult]]] = deque()
        try:
            for tile, pixels in tiles:
                pending.append((tile, pixels, self._submit(pixels)))
                if len(pending) > self._batcher.depth:
                    tile, pixels, future = pending.popleft()
                    yield tile, pixels, future.result()
            for tile, pixels, future in pending:
                yield tile, pixels, future.result()
        finally:
            for _, _, future in pending:
                future.cancel()

    def _submit(self, pixels: Pixels | None) -> Future[TileResult]:
        if pixels is not None and not _is_blank(pixels):
            return self._batcher.submit(pixels)
        blank: Future[TileResult] = Future()
        blank.set_result(_NOTHING)
        return blank

    def _retile(
        self, tile: Tile, pixels: Pixels | None, result: TileResult, tries: int
    ) -> tuple[TileResult, int]:
        """Runs a crowded tile again as smaller ones, each of which has the caps to itself.

        Also returns how many it ran.
        """
        if pixels is None or not result.crowded or not tries:
            return result, 0
        card = self._plan.card
        smaller = subdivide(tile.area.width, tile.area.height, card.tile_sides)
        if len(smaller) == 1:
            return result, 0
        parts, crowded, count = [], False, len(smaller)
        for part, part_pixels, found in self._results((t, t.cut_from(pixels)) for t in smaller):
            found, reruns = self._retile(part, part_pixels, found, tries - 1)
            parts.append(place(found.detections, part, SCORE_FLOOR))
            crowded, count = crowded or found.crowded, count + reruns
        # The larger tile still has the better view of large objects.
        merged = merge([join_tiles(parts)], min_score=SCORE_FLOOR, max_iou=card.max_iou)
        both = Detections.join([result.detections, merged])
        kept = rotated_nms(both.boxes, both.scores, both.labels, max_iou=card.max_iou)
        return TileResult(both[kept], crowded), count


def _cut(
    blocks: list[Block], supplied: Iterable[Pixels | None], levels: Levels
) -> Iterator[tuple[Tile, Pixels | None]]:
    for block, pixels in zip(blocks, supplied, strict=True):
        # A level that no class needs is read only to make the next from it.
        shown = pixels if levels.is_searched(block.level) else None
        for tile in block.tiles:
            yield tile, None if shown is None else tile.cut_from(shown, *block.area[:2])


def _is_blank(pixels: Pixels) -> bool:
    """Says whether a tile is of one colour. The first row settles it for most."""
    first = pixels[0]
    return bool((first == first[0]).all() and (pixels == first).all())
