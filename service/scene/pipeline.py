"""The one path from an image file to an answer, for every interface: plan, search, conclude."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import Protocol

import numpy as np
import shapely
from pydantic import BaseModel, Field

from skewbox.model.config import Precision
from skewbox.model.detections import Detections
from skewbox.service.scene.batcher import Batcher
from skewbox.service.scene.features import Features, locate
from skewbox.service.scene.merging import Sightings, merge
from skewbox.service.scene.options import DetectOptions
from skewbox.service.scene.plan import Plan, open_plan
from skewbox.service.scene.raster import Source
from skewbox.service.scene.search import BlockResult, OnProgress, Search
from skewbox.service.scene.stopwatch import Stopwatch

_CROWDED_TILES_NAMED = 10


class Metadata(BaseModel):
    crs: str = Field(description="Of the geometry: an EPSG code, or pixel")
    model: str
    backend: str
    precision: str
    width: int = Field(description="Of the source image, in pixels")
    height: int
    bands: tuple[int, ...] = Field(description="Those that the model saw, from 1")
    rescale: tuple[float, ...] | None = Field(description="The values mapped onto 0 and 255")
    scale: float = Field(description="The factor by which the image was enlarged")
    gsd_m: float | None = Field(description="Metres a pixel of the source image")
    min_score: float = Field(description="The lowest threshold of the classes searched for")
    tiles: int = Field(description="Those that the model ran on. Blank ones are skipped")
    counts: dict[str, int] = Field(description="Of objects, by class")
    unseen_classes: list[str] = Field(
        [], description="Classes too small to see in this image, whatever `counts` says"
    )
    seconds: float
    warnings: list[str] = Field(description="Whatever limits this answer")


@dataclass(frozen=True)
class Answer:
    features: Features
    classes: tuple[str, ...]
    metadata: Metadata


class RanOn(Protocol):
    """What an answer says about the runtime, which may have been on another host."""

    @property
    def backend(self) -> str: ...

    @property
    def precision(self) -> Precision: ...

    @property
    def warnings(self) -> tuple[str, ...]: ...


def detect(
    source: Source,
    batcher: Batcher,
    options: DetectOptions,
    on_progress: OnProgress = lambda done, total: None,
    stopwatch: Stopwatch | None = None,
) -> Answer:
    started, done = time.perf_counter(), count(1)
    stage = (stopwatch or Stopwatch()).stage
    with stage("open"), open_plan(source, batcher.runtime.card, options) as plan:
        with stage("search"):
            searched = Search(plan, batcher).blocks(
                range(len(plan.blocks)), lambda: on_progress(next(done), plan.tile_count)
            )
            results = list(searched)
        with stage("merge"):
            return conclude(plan, results, batcher.runtime, started)


def conclude(plan: Plan, results: Sequence[BlockResult], ran_on: RanOn, started: float) -> Answer:
    """Takes one result for each of the plan's blocks, and when by `perf_counter` work began."""
    view, card = plan.view, plan.card
    features = locate(_merged(plan, results), view, plan.crs)
    counts = np.bincount(features.detections.labels).tolist()
    missed = (
        []
        if plan.blocks or not plan.levels.factors_needed
        else ["The area to search lies outside the image."]
    )
    metadata = Metadata(
        crs=plan.crs,
        model=card.name,
        backend=ran_on.backend,
        precision=ran_on.precision,
        width=view.scene.width,
        height=view.scene.height,
        bands=view.scene.colours.bands,
        rescale=view.scene.colours.rescale,
        scale=round(view.scale, 6),
        gsd_m=view.gsd and round(view.gsd, 6),
        min_score=plan.min_score,
        tiles=sum(result.tiles_run for result in results),
        counts={name: count for name, count in zip(card.classes, counts, strict=False) if count},
        unseen_classes=view.unseen_classes,
        seconds=round(time.perf_counter() - started, 3),
        warnings=[*ran_on.warnings, *view.warnings, *missed, *_crowding_warnings(plan, results)],
    )
    return Answer(features, card.classes, metadata)


def _merged(plan: Plan, results: Sequence[BlockResult]) -> Detections:
    """In the view's pixels."""
    levels: list[list[Sightings]] = [[]]
    for block, result in zip(plan.blocks, results, strict=True):
        levels += [[] for _ in range(block.level + 1 - len(levels))]
        levels[block.level].append(result.sightings)
    found = merge(
        [Sightings.join(parts) for parts in levels],
        min_score=plan.min_scores,
        max_iou=plan.card.max_iou,
        plan=plan.levels,
    )
    found = replace(found, boxes=found.boxes + np.array([*plan.window[:2], 0, 0, 0]))
    if plan.area is None:
        return found
    return found[shapely.intersects_xy(plan.area, found.boxes[:, :2] * plan.view.pixel_size)]


def _crowding_warnings(plan: Plan, results: Sequence[BlockResult]) -> list[str]:
    crowded = [
        np.multiply(area[:2], plan.levels.factors[block.level])
        for block, result in zip(plan.blocks, results, strict=True)
        for area in result.crowded
    ]
    if not crowded:
        return []
    origins = np.array(crowded[:_CROWDED_TILES_NAMED]) + plan.window[:2]
    places = ", ".join(f"({x:.0f}, {y:.0f})" for x, y in origins * plan.view.pixel_size)
    return [
        f"Some objects may be missing from crowded tiles ({len(crowded)} in all), starting at "
        f"pixels {places}. A larger scale spreads them out."
    ]
