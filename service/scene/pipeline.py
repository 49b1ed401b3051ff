"""The one path from an image file to an answer, for every interface."""

import time
from dataclasses import dataclass

import numpy as np
from pydantic import BaseModel

from skewbox.model.boxes import Flags
from skewbox.model.card import ModelCard
from skewbox.service.scene.batcher import Batcher
from skewbox.service.scene.errors import OptionError
from skewbox.service.scene.features import PIXEL_CRS, Features, locate
from skewbox.service.scene.location import LONGITUDE_LATITUDE, check_output_crs
from skewbox.service.scene.options import DetectOptions
from skewbox.service.scene.raster import Source
from skewbox.service.scene.scene import Scene, open_scene
from skewbox.service.scene.search import OnProgress, Search
from skewbox.service.scene.tiling import Rectangle
from skewbox.service.scene.view import View, choose_view

_CROWDED_TILES_NAMED = 10


class Metadata(BaseModel):
    crs: str
    model: str
    backend: str
    precision: str
    width: int
    height: int
    bands: tuple[int, ...]
    rescale: tuple[float, ...] | None
    scale: float
    gsd_m: float | None
    min_score: float
    tiles: int
    counts: dict[str, int]
    seconds: float
    warnings: list[str]


@dataclass(frozen=True)
class Answer:
    features: Features
    classes: tuple[str, ...]
    metadata: Metadata


def check_options(options: DetectOptions, card: ModelCard) -> None:
    """Refuses what can be refused without the image."""
    if unknown := [name for name in options.classes or () if name not in card.classes]:
        raise OptionError(
            f"classes: {card.name} has no class {unknown[0]!r}; it has {', '.join(card.classes)}"
        )
    if options.crs not in (None, PIXEL_CRS):
        check_output_crs(options.crs)


def detect(
    source: Source,
    batcher: Batcher,
    options: DetectOptions,
    on_progress: OnProgress = lambda done, total: None,
) -> Answer:
    started = time.perf_counter()
    runtime, card = batcher.runtime, batcher.runtime.card
    check_options(options, card)
    min_score = card.min_score if options.min_score is None else options.min_score
    wanted: Flags = np.isin(card.classes, options.classes or card.classes)
    with open_scene(source, bands=options.bands, rescale=options.rescale) as scene:
        crs = _output_crs(scene, options.crs)
        view = choose_view(scene, card, options)
        search = Search(batcher, wanted=wanted, min_score=min_score)
        features = locate(search.run(view, on_progress), view, crs)
    counts = np.bincount(features.detections.labels).tolist()
    metadata = Metadata(
        crs=crs,
        model=card.name,
        backend=runtime.backend,
        precision=runtime.precision,
        width=scene.width,
        height=scene.height,
        bands=scene.colours.bands,
        rescale=scene.colours.rescale,
        scale=round(view.scale, 6),
        gsd_m=view.gsd and round(view.gsd, 6),
        min_score=min_score,
        tiles=search.tiles_run,
        counts={name: count for name, count in zip(card.classes, counts, strict=False) if count},
        seconds=round(time.perf_counter() - started, 3),
        warnings=[*runtime.warnings, *view.warnings, *_crowding_warnings(search.crowded, view)],
    )
    return Answer(features, card.classes, metadata)


def _output_crs(scene: Scene, asked: str | None) -> str:
    if scene.location is not None:
        return asked or LONGITUDE_LATITUDE
    if asked not in (None, PIXEL_CRS):
        raise OptionError(
            f"crs: {scene.source.name} has no location, so only crs=pixel is possible"
        )
    return PIXEL_CRS


def _crowding_warnings(crowded: list[Rectangle], view: View) -> list[str]:
    if not crowded:
        return []
    origins = np.array([area[:2] for area in crowded[:_CROWDED_TILES_NAMED]]) * view.pixel_size
    places = ", ".join(f"({x:.0f}, {y:.0f})" for x, y in origins)
    return [
        f"Some objects may be missing from crowded tiles ({len(crowded)} in all), starting at "
        f"pixels {places}. A larger scale spreads them out."
    ]
