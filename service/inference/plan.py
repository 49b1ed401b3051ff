"""Everything about a search that is fixed before a tile runs, from the scene and options alone."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import shapely
from pydantic_core import to_json

from skewbox.model.store.card import ModelCard
from skewbox.model.structures.boxes import Floats
from skewbox.service.core.errors import OptionError
from skewbox.service.geo.areas import find_area, parse_aoi
from skewbox.service.geo.georeferencing import LONGITUDE_LATITUDE, PIXEL_CRS, check_output_crs
from skewbox.service.inference.options import DetectOptions
from skewbox.service.inference.scales import Levels, Scaling, choose_scaling, plan_levels
from skewbox.service.inference.tiling import Block, Rectangle, plan_blocks
from skewbox.service.io.sources import Source
from skewbox.service.raster.reader import SceneReader, open_scene

# Searched round an area, in resampled pixels, so that objects on its edge are seen whole.
_MARGIN = 384


@dataclass(frozen=True)
class Plan:
    card: ModelCard
    # The options, with the bands and stretch filled in. Planning by them gives this again.
    options: DetectOptions
    scene: SceneReader
    scaling: Scaling
    # The area to search, in the scene's pixels. None is all of it.
    area: shapely.Geometry | None
    # The part of the view that the blocks' coordinates refer to.
    window: Rectangle
    levels: Levels
    blocks: list[Block]

    @cached_property
    def min_scores(self) -> Floats:
        """Each class's threshold."""
        asked = self.options.min_score
        return np.array([own if asked is None else asked for own in self.card.min_scores])

    @property
    def min_score(self) -> float:
        """The lowest threshold among the classes asked for."""
        classes = self.card.classes
        return float(self.min_scores[np.isin(classes, self.options.classes or classes)].min())

    @property
    def crs(self) -> str:
        return self.options.crs or (LONGITUDE_LATITUDE if self.scene.georeferencing else PIXEL_CRS)

    @cached_property
    def tile_count(self) -> int:
        return sum(len(block.tiles) for block in self.blocks)

    @property
    def fingerprint(self) -> str:
        """A digest of the plan and of its files. Blocks' results mix only if they agree in it."""
        blocks = [(block.level, [tile.area for tile in block.tiles]) for block in self.blocks]
        size = self.scaling.width, self.scaling.height
        fixed = self.options, size, self.window, self.levels, blocks, self.scene.files.fingerprint
        return hashlib.sha256(to_json(fixed, inf_nan_mode="strings")).hexdigest()[:32]


def check_options(options: DetectOptions, card: ModelCard) -> None:
    """Refuses what can be refused without the image."""
    if unknown := [name for name in options.classes or () if name not in card.classes]:
        raise OptionError(
            f"classes: {card.name} has no class {unknown[0]!r}; it has {', '.join(card.classes)}"
        )
    if options.crs not in (None, PIXEL_CRS):
        check_output_crs(options.crs)
    if options.aoi is not None:
        parse_aoi(options.aoi)


@contextmanager
def open_plan(source: Source, card: ModelCard, options: DetectOptions) -> Iterator[Plan]:
    """Opens a source and plans it. Use the plan only in this thread, since it holds the file."""
    check_options(options, card)
    with open_scene(
        source, bands=options.bands, rescale=options.rescale, height=options.height
    ) as scene:
        yield _plan(scene, card, options)


def _plan(scene: SceneReader, card: ModelCard, options: DetectOptions) -> Plan:
    if scene.georeferencing is None and options.crs not in (None, PIXEL_CRS):
        raise OptionError(
            f"crs: {scene.source.name} has no location, so only crs=pixel is possible"
        )
    scaling = choose_scaling(scene, card, options)
    area = find_area(
        options.bbox,
        options.aoi,
        (scene.width, scene.height),
        scene.georeferencing,
        scene.source.name,
    )
    window, searched = Rectangle(0, 0, scaling.width, scaling.height), None
    if area is not None:
        window, searched = _surroundings(area, scaling)
    resampled = "" if scaling.scale == 1 else " once scaled"
    scene.source.check_pixels(window.width, window.height, resampled)
    levels = plan_levels(window, scaling, card, options)
    blocks = plan_blocks(
        window.width,
        window.height,
        card.tile_sides,
        card.tile_overlap,
        levels=levels.count,
        near=searched,
        margin=_MARGIN,
    )
    chosen = {"bands": scene.bands, "rescale": scene.rescale}
    return Plan(
        card, options.model_copy(update=chosen), scene, scaling, area, window, levels, blocks
    )


def _surroundings(area: shapely.Geometry, scaling: Scaling) -> tuple[Rectangle, shapely.Geometry]:
    """The window round an area, and the area in that window's pixels."""
    if area.is_empty:
        return Rectangle(0, 0, 0, 0), area
    shown = shapely.transform(area, lambda points: points / scaling.pixel_size)
    start = np.maximum(np.floor(shown.bounds[:2]) - _MARGIN, 0).astype(int)
    end = np.minimum(np.ceil(shown.bounds[2:]) + _MARGIN, [scaling.width, scaling.height]).astype(
        int
    )
    searched = shapely.transform(shown, lambda points: points - start)
    shapely.prepare(searched)
    return Rectangle(*start.tolist(), *(end - start).tolist()), searched
