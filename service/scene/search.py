"""Searches blocks: reads each one's tiles while the model runs on earlier ones.

A block's result depends only on the plan and the model, so blocks are also the unit in which jobs
are checkpointed and distributed.
"""

import io
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from typing import Self

import numpy as np

from skewbox.export.runtimes.base import TileResult
from skewbox.model.boxes import Pixels
from skewbox.model.config import SCORE_FLOOR
from skewbox.model.detections import Detections
from skewbox.model.nms import rotated_nms
from skewbox.service.scene.batcher import Batcher
from skewbox.service.scene.levels import Levels
from skewbox.service.scene.merging import Sightings, merge, place
from skewbox.service.scene.plan import Plan
from skewbox.service.scene.supply import Supply
from skewbox.service.scene.tiling import Block, Rectangle, Tile, subdivide

_MAX_SUBDIVISIONS = 2
_NOTHING = TileResult(Detections.join([]), crowded=False)

# Told the tiles done and the tiles in all. It may raise to stop the search.
OnProgress = Callable[[int, int], None]


@dataclass(frozen=True)
class BlockResult:
    # In the pixels of the block's own level.
    sightings: Sightings
    tiles_run: int
    # Tiles that may hold more objects than were found.
    crowded: list[Rectangle]

    def to_bytes(self) -> bytes:
        found, extents = self.sightings.found, self.sightings.fragment_extents
        arrays = found.boxes, found.scores, found.labels, extents, self.tiles_run, self.crowded
        buffer = io.BytesIO()
        for array in arrays:
            np.save(buffer, np.asarray(array), allow_pickle=False)
        return buffer.getvalue()

    @classmethod
    def from_bytes(cls, stored: bytes) -> Self:
        buffer = io.BytesIO(stored)
        boxes, scores, labels, extents, tiles_run, crowded = (np.load(buffer) for _ in range(6))
        sightings = Sightings(Detections(boxes, scores, labels), extents)
        return cls(sightings, int(tiles_run), [Rectangle(*area) for area in crowded.tolist()])


class Search:
    """Use one for all the blocks of a plan that a thread searches, since it remembers pixels."""

    def __init__(self, plan: Plan, batcher: Batcher) -> None:
        self._plan, self._batcher, self._supply = plan, batcher, Supply(plan)

    def blocks(
        self, indices: Iterable[int], on_tile: Callable[[], None] = lambda: None
    ) -> Generator[BlockResult, None, None]:
        """The result of each of the plan's blocks at `indices`. `on_tile` may raise to stop."""
        plan, indices = self._plan, list(indices)
        blocks = [plan.blocks[index] for index in indices]
        with (
            closing(self._supply.read(indices, self._batcher.runtime.streams)) as supplied,
            closing(self._results(_cut(blocks, supplied, plan.levels))) as results,
        ):
            for block in blocks:
                parts, tiles_run, crowded = [], 0, []
                for tile, pixels, result in islice(results, len(block.tiles)):
                    tiles_run += result is not _NOTHING
                    # The other levels are for large objects, which no cap cuts.
                    if block.level in plan.levels.first:
                        result, reruns = self._relieve(tile, pixels, result, _MAX_SUBDIVISIONS)
                        tiles_run += reruns
                        crowded += [tile.area] * result.crowded
                    if len(found := result.detections):
                        found = found[plan.levels.reported(found, block.level)]
                        parts.append(place(found, tile, plan.min_scores))
                    on_tile()
                yield BlockResult(Sightings.join(parts), tiles_run, crowded)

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

    def _relieve(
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
            found, reruns = self._relieve(part, part_pixels, found, tries - 1)
            parts.append(place(found.detections, part, SCORE_FLOOR))
            crowded, count = crowded or found.crowded, count + reruns
        # The larger tile still has the better view of large objects.
        merged = merge([Sightings.join(parts)], min_score=SCORE_FLOOR, max_iou=card.max_iou)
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
    """Of one colour. The first row settles it for most tiles."""
    first = pixels[0]
    return bool((first == first[0]).all() and (pixels == first).all())
