"""Finds the objects in a view: reads its tiles while the model runs on earlier ones, and merges."""

from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future
from contextlib import closing

from skewbox.export.runtimes.base import TileResult
from skewbox.model.boxes import Flags, Pixels
from skewbox.model.config import SCORE_FLOOR
from skewbox.model.detections import Detections
from skewbox.model.nms import rotated_nms
from skewbox.service.scene.batcher import Batcher
from skewbox.service.scene.merging import merge, place
from skewbox.service.scene.tiling import Grid, Rectangle, Tile, plan_grid, subdivide
from skewbox.service.scene.view import View

_MAX_SUBDIVISIONS = 2

# Told the tiles done and the tiles in all. It may raise to stop the search.
OnProgress = Callable[[int, int], None]
Reader = Callable[[Rectangle], Pixels]


class Search:
    def __init__(self, batcher: Batcher, *, wanted: Flags, min_score: float) -> None:
        """`wanted` has one flag for each of the model's classes."""
        self._batcher, self._wanted, self._min_score = batcher, wanted, min_score
        self._card = batcher.runtime.card
        self._max_iou = self._card.detector.selection.max_iou
        self.tiles_run = 0
        # Tiles that may hold more objects than were found, in the view's pixels.
        self.crowded: list[Rectangle] = []

    def run(self, view: View, on_progress: OnProgress) -> Detections:
        """Detections in the view's pixels, best first."""
        grid = plan_grid(view.width, view.height, self._card.tile_sides, self._card.tile_overlap)
        parts = []
        with closing(self._results(grid, view.read)) as results:
            for done, (tile, pixels, result) in enumerate(results, start=1):
                result = self._relieve(tile, pixels, result, _MAX_SUBDIVISIONS)
                if result.crowded:
                    self.crowded.append(tile.area)
                found = result.detections
                if len(found):
                    parts.append(place(found[self._wanted[found.labels]], tile, self._min_score))
                on_progress(done, len(grid))
        return merge(parts, min_score=self._min_score, max_iou=self._max_iou)

    def _results(
        self, grid: Grid, read: Reader
    ) -> Generator[tuple[Tile, Pixels, TileResult], None, None]:
        pending: deque[tuple[Tile, Pixels, Future[TileResult]]] = deque()
        try:
            for tile, pixels in _cut_tiles(grid, read):
                pending.append((tile, pixels, self._submit(pixels)))
                if len(pending) > self._batcher.depth:
                    tile, pixels, future = pending.popleft()
                    yield tile, pixels, future.result()
            for tile, pixels, future in pending:
                yield tile, pixels, future.result()
        finally:
            for _, _, future in pending:
                future.cancel()

    def _submit(self, pixels: Pixels) -> Future[TileResult]:
        if pixels.min() < pixels.max():
            self.tiles_run += 1
            return self._batcher.submit(pixels)
        blank: Future[TileResult] = Future()
        blank.set_result(TileResult(Detections.join([]), crowded=False))
        return blank

    def _relieve(self, tile: Tile, pixels: Pixels, result: TileResult, tries: int) -> TileResult:
        """Runs a crowded tile again as smaller ones, each of which has the caps to itself."""
        if not result.crowded or not tries:
            return result
        grid = subdivide(tile.area.width, tile.area.height, self._card.tile_sides)
        if len(grid) == 1:
            return result
        parts, crowded = [], False
        for part, part_pixels, found in self._results(grid, lambda a: pixels[a.top :, a.left :]):
            found = self._relieve(part, part_pixels, found, tries - 1)
            parts.append(place(found.detections, part, SCORE_FLOOR))
            crowded |= found.crowded
        # The larger tile still has the better view of large objects.
        smaller = merge(parts, min_score=SCORE_FLOOR, max_iou=self._max_iou)
        both = Detections.join([result.detections, smaller])
        kept = rotated_nms(both.boxes, both.scores, both.labels, max_iou=self._max_iou)
        return TileResult(both[kept], crowded)


def _cut_tiles(grid: Grid, read: Reader) -> Iterator[tuple[Tile, Pixels]]:
    for block in grid.blocks():
        area = block.area
        pixels = read(area)
        for tile in block.tiles:
            yield tile, tile.cut_from(pixels, area.left, area.top)
