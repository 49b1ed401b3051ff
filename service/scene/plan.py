"""Everything about a search that is fixed before a tile runs, from the scene and options alone."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import shapely

from skewbox.model.boxes import Floats
from skewbox.model.card import ModelCard
from skewbox.service.scene.area import find_area, parse_aoi
from skewbox.service.scene.errors import OptionError
from skewbox.service.scene.features import PIXEL_CRS
from skewbox.service.scene.formats import check_format
from skewbox.service.scene.levels import Levels, plan_levels
from skewbox.service.scene.location import LONGITUDE_LATITUDE, check_output_crs
from skewbox.service.scene.options import DetectOptions
from skewbox.service.scene.raster import Source
from skewbox.service.scene.scene import Scene, open_scene
from skewbox.service.scene.tiling import Block, Rectangle, plan_blocks
from skewbox.service.scene.view import View, choose_view

# Searched round an area, in the view's pixels, so that objects on its edge are seen whole.
_MARGIN = 384


@dataclass(frozen=True)
class Plan:
    card: ModelCard
    # With the bands and stretch filled in. Planning by them gives this again.
    options: DetectOptions
    view: View
    # In the scene's pixels. None is all of it.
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
        return self.options.crs or (LONGITUDE_LATITUDE if self.view.scene.location else PIXEL_CRS)

    @cached_property
    def tile_count(self) -> int:
        return sum(len(block.tiles) for block in self.blocks)

    @cached_property
    def digest(self) -> str:
        """Blocks' results may be mixed only between plans that agree in this, and in the model."""
        fixed = (
            self.options,
            self.view.width,
            self.view.height,
            self.window,
            self.levels,
            self.blocks,
        )
        return hashlib.sha256(repr(fixed).encode()).hexdigest()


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
    check_format(options.format, options.crs)


@contextmanager
def open_plan(source: Source, card: ModelCard, options: DetectOptions) -> Iterator[Plan]:
    """Use the plan only in the thread that opened it, since it holds the open file."""
    check_options(options, card)
    with open_scene(
        source, bands=options.bands, rescale=options.rescale, height=options.height
    ) as scene:
        yield _plan(scene, card, options)


def _plan(scene: Scene, card: ModelCard, options: DetectOptions) -> Plan:
    if scene.location is None and options.crs not in (None, PIXEL_CRS):
        raise OptionError(
            f"crs: {scene.source.name} has no location, so only crs=pixel is possible"
        )
    view, area = choose_view(scene, card, options), find_area(scene, options)
    window, searched = Rectangle(0, 0, view.width, view.height), None
    if area is not None:
        window, searched = _surroundings(area, view)
    resampled = "" if view.scale == 1 else " once scaled"
    scene.source.check_pixels(window.width, window.height, resampled)
    levels = plan_levels(window, view, card, options)
    blocks = plan_blocks(
        window.width,
        window.height,
        card.tile_sides,
        card.tile_overlap,
        factors=levels.factors_needed,
        within=searched,
    )
    chosen = {"bands": scene.colours.bands, "rescale": scene.colours.rescale}
    return Plan(card, options.model_copy(update=chosen), view, area, window, levels, blocks)


def _surroundings(area: shapely.Geometry, view: View) -> tuple[Rectangle, shapely.Geometry]:
    """The window round an area, and the part of that window to search."""
    if area.is_empty:
        return Rectangle(0, 0, 0, 0), area
    shown = shapely.transform(area, lambda points: points / view.pixel_size)
    start = np.maximum(np.floor(shown.bounds[:2]) - _MARGIN, 0).astype(int)
    end = np.minimum(np.ceil(shown.bounds[2:]) + _MARGIN, [view.width, view.height]).astype(int)
    searched = shapely.transform(shown, lambda points: points - start).simplify(8).buffer(_MARGIN)
    return Rectangle(*start.tolist(), *(end - start).tolist()), searched
