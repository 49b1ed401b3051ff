"""The one path from a source to its result, for every interface: plan, run blocks, postprocess."""

import time
from collections.abc import Callable, Generator, Sequence
from contextlib import closing, nullcontext
from dataclasses import replace
from itertools import product
from typing import Protocol

import numpy as np
import shapely

from skewbox.model.config import Precision
from skewbox.model.store.card import ModelCard
from skewbox.model.structures.boxes import corners
from skewbox.model.structures.detections import Detections
from skewbox.service.core.limits import LARGE_TILES, AdmissionQueue, current_supervisor
from skewbox.service.core.stopwatch import Stopwatch
from skewbox.service.geo.geometry import find_footprint
from skewbox.service.inference.batcher import TileQueue
from skewbox.service.inference.blocks import BlockResult, BlockRunner
from skewbox.service.inference.merging import join_tiles, merge
from skewbox.service.inference.options import DetectOptions
from skewbox.service.inference.plan import Plan, open_plan
from skewbox.service.inference.results import Metadata, SceneResult, count_by_class, locate
from skewbox.service.inference.tiling import REDUCTION
from skewbox.service.io.sources import Source

_CROWDED_TILES_NAMED = 10
# Points along each side of an area, at which it is checked for data.
_AREA_SAMPLES = 16

# Each block's place in its plan, and its result.
BlockResults = Generator[tuple[int, BlockResult], None, None]


class RanOn(Protocol):
    """What an answer says about the runtime, which may have been on another host."""

    @property
    def backend(self) -> str: ...

    @property
    def precision(self) -> Precision: ...

    @property
    def warnings(self) -> tuple[str, ...]: ...


class Executor(Protocol):
    """Runs blocks, here or on a cluster."""

    card: ModelCard
    # How many inputs at a time keep it busy.
    threads: int
    # A few large scenes do, and each holds memory and perhaps a copy on disk.
    large_scenes: AdmissionQueue

    @property
    def ran_on(self) -> RanOn: ...

    def blocked_reason(self) -> str | None:
        """Says why it can do nothing now."""

    def warnings(self) -> list[str]: ...

    def run(self, plan: Plan, indices: Sequence[int], proceed: Callable[[], None]) -> BlockResults:
        """Runs blocks in any order. `proceed` is called often, and may raise to stop."""


class LocalExecutor:
    """Runs blocks in this process."""

    def __init__(self, queue: TileQueue) -> None:
        runtime = queue.runtime
        self._queue, self.card, self.ran_on = queue, runtime.card, runtime
        self.threads = min(32, runtime.streams * runtime.batch_size + 2)
        self.large_scenes = AdmissionQueue(max(2, runtime.streams // 4))

    def blocked_reason(self) -> str | None:
        return None

    def warnings(self) -> list[str]:
        return []

    def run(self, plan: Plan, indices: Sequence[int], proceed: Callable[[], None]) -> BlockResults:
        with closing(BlockRunner(plan, self._queue).blocks(indices, proceed)) as results:
            yield from zip(indices, results, strict=True)


class Checkpoints:
    """Keeps finished blocks, so that an input can be resumed. This base keeps none."""

    def resume(self, plan: Plan) -> dict[int, BlockResult]:
        return {}

    def keep(self, index: int, result: BlockResult, share: float) -> None:
        """Takes a block's result, with which `share` of the input's tiles are done."""


def detect(
    source: Source,
    executor: Executor | TileQueue,
    options: DetectOptions,
    *,
    checkpoints: Checkpoints | None = None,
    stopwatch: Stopwatch | None = None,
    mosaic: bool = False,
) -> SceneResult:
    """Finds the objects in one source, under the current supervisor.

    A queue stands for a `LocalExecutor` of its own. A part of a `mosaic` gets the column `ground`.
    """
    executor = LocalExecutor(executor) if isinstance(executor, TileQueue) else executor
    started, supervisor = time.perf_counter(), current_supervisor()
    checkpoints, stage = checkpoints or Checkpoints(), (stopwatch or Stopwatch()).stage
    with stage("open"), open_plan(source, executor.card, options) as plan:
        supervisor.planned(plan.tile_count)
        results, every = checkpoints.resume(plan), range(len(plan.blocks))
        tiles = sum(len(plan.blocks[index].tiles) for index in results)
        missing = [index for index in every if index not in results]
        is_large = plan.tile_count > LARGE_TILES
        with (
            stage("search"),
            executor.large_scenes.admitted(supervisor.proceed) if is_large else nullcontext(),
            closing(executor.run(plan, missing, supervisor.proceed)) as finished,
        ):
            for index, results[index] in finished:
                tiles += len(plan.blocks[index].tiles)
                checkpoints.keep(index, results[index], tiles / plan.tile_count)
        with stage("merge"):
            result = postprocess(plan, [results[i] for i in every], executor.ran_on, started)
            if mosaic and (place := plan.scene.georeferencing):
                ground = place.project(corners(result.detections.boxes))
                return replace(result, detections=result.detections.with_columns(ground=ground))
            return result


def postprocess(
    plan: Plan, results: Sequence[BlockResult], ran_on: RanOn, started: float
) -> SceneResult:
    """Merges and locates the blocks' results. Work began at `started`, by `perf_counter`."""
    scene, scaling, card = plan.scene, plan.scaling, plan.card
    place, merged = scene.georeferencing, _merged(plan, results)
    found = locate(merged, place, plan.crs, pixel_size=scaling.pixel_size, gsd=scaling.gsd)
    missed = [] if len(merged) else _area_warnings(plan)
    metadata = Metadata(
        crs=plan.crs,
        model=card.name,
        backend=ran_on.backend,
        precision=ran_on.precision,
        width=scene.width,
        height=scene.height,
        bands=scene.bands,
        rescale=scene.rescale,
        scale=round(scaling.scale, 6),
        gsd_m=scaling.gsd and round(scaling.gsd, 6),
        min_score=plan.min_score,
        tiles=sum(result.tiles_run for result in results),
        counts=count_by_class(found, card.classes),
        unseen_classes=scaling.unseen_classes,
        seconds=round(time.perf_counter() - started, 3),
        warnings=[*ran_on.warnings, *scaling.warnings, *missed, *_crowding_warnings(plan, results)],
    )
    footprint = find_footprint((scene.width, scene.height), place)
    return SceneResult(found, card.classes, metadata, footprint)


def _merged(plan: Plan, results: Sequence[BlockResult]) -> Detections:
    """Merges the blocks' detections, in the resampled scene's pixels."""
    levels: list[list[Detections]] = [[]]
    for block, result in zip(plan.blocks, results, strict=True):
        levels += [[] for _ in range(block.level + 1 - len(levels))]
        levels[block.level].append(result.detections)
    found = merge(
        [join_tiles(parts) for parts in levels],
        min_score=plan.min_scores,
        max_iou=plan.card.max_iou,
        first_levels=plan.levels.first,
    )
    found = replace(found, boxes=found.boxes + np.array([*plan.window[:2], 0, 0, 0]))
    if plan.area is None:
        return found
    return found[shapely.intersects_xy(plan.area, found.boxes[:, :2] * plan.scaling.pixel_size)]


def _area_warnings(plan: Plan) -> list[str]:
    """Says why an area that was asked for could show nothing."""
    area = plan.area
    if area is None:
        return []
    if area.is_empty:
        return ["The area to search lies outside the image."]
    left, top, right, bottom = area.bounds
    steps = (np.arange(_AREA_SAMPLES) + 0.5) / _AREA_SAMPLES
    grid = np.array(list(product(left + steps * (right - left), top + steps * (bottom - top))))
    parts = shapely.get_parts(area)[: _AREA_SAMPLES**2]
    points = np.vstack(
        [
            shapely.get_coordinates(shapely.point_on_surface(parts)),
            grid[shapely.contains_xy(area, grid)],
        ]
    )
    if any(plan.scene.read(x, y, 1, 1).any() for x, y in points.astype(int).tolist()):
        return []
    return ["The image has no data in the area to search, so nothing was seen."]


def _crowding_warnings(plan: Plan, results: Sequence[BlockResult]) -> list[str]:
    crowded = [
        np.multiply(area[:2], REDUCTION**block.level)
        for block, result in zip(plan.blocks, results, strict=True)
        for area in result.crowded
    ]
    if not crowded:
        return []
    origins = np.array(crowded[:_CROWDED_TILES_NAMED]) + plan.window[:2]
    places = ", ".join(f"({x:.0f}, {y:.0f})" for x, y in origins * plan.scaling.pixel_size)
    return [
        f"Some objects may be missing from crowded tiles ({len(crowded)} in all), starting at "
        f"pixels {places}. A larger scale spreads them out."
    ]
