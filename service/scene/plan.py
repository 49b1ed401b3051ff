"""Everything about a search that is fixed before a tile runs, from the scene and options alone."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import shapely

from skewbox.model.card import ModelCard
from skewbox.model.detections import Detections
from skewbox.service.scene.area import find_area, parse_aoi
from skewbox.service.scene.errors import OptionError
from skewbox.service.scene.features import PIXEL_CRS
from skewbox.service.scene.formats import check_format
from skewbox.service.scene.location import LONGITUDE_LATITUDE, check_output_crs
from skewbox.service.scene.options import DetectOptions
from skewbox.service.scene.raster import Source
from skewbox.service.scene.scene import Scene, open_scene
from skewbox.service.scene.tiling import REDUCTION, Block, Rectangle, plan_blocks
from skewbox.service.scene.view import View, choose_view
from skewbox.service.scene.visibility import longest_credible

# Searched round an area, in the view's pixels, so that objects on its edge are seen whole.
_MARGIN = 384
# A view no longer than this holds no object that is too large for the model.
_LONGEST_WITHOUT_COARSE_PASS = 512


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
    blocks: list[Block]

    @property
    def min_score(self) -> float:
        return self.card.min_score if self.options.min_score is None else self.options.min_score

    @property
    def crs(self) -> str:
        return self.options.crs or (LONGITUDE_LATITUDE if self.view.scene.location else PIXEL_CRS)

    def wanted(self, found: Detections, level: int) -> Detections:
        """Those of the classes asked for. A coarse pass can take a roof for a giant car."""
        asked = self.options.classes or self.card.classes
        kept = np.array([name in asked for name in self.card.classes])[found.labels]
        if level and self.view.gsd is not None:
            metres = found.boxes[:, 2] * REDUCTION**level * self.view.gsd / self.view.scale
            kept &= metres < np.array(longest_credible(self.card))[found.labels]
        return found[kept]

    @cached_property
    def tile_count(self) -> int:
        return sum(len(block.tiles) for block in self.blocks)

    @cached_property
    def digest(self) -> str:
        """Blocks' results may be mixed only between plans that agree in this, and in the model."""
        fixed = self.options, self.view.width, self.view.height, self.window, self.blocks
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
    blocks = plan_blocks(
        window.width,
        window.height,
        card.tile_sides,
        card.tile_overlap,
        levels=_level_count(window, view, card),
        within=searched,
    )
    chosen = {"bands": scene.colours.bands, "rescale": scene.colours.rescale}
    return Plan(card, options.model_copy(update=chosen), view, area, window, blocks)


def _surroundings(area: shapely.Geometry, view: View) -> tuple[Rectangle, shapely.Geometry]:
    """The window round an area, and the part of that window to search."""
    if area.is_empty:
        return Rectangle(0, 0, 0, 0), area
    shown = shapely.transform(area, lambda points: points / view.pixel_size)
    start = np.maximum(np.floor(shown.bounds[:2]) - _MARGIN, 0).astype(int)
    end = np.minimum(np.ceil(shown.bounds[2:]) + _MARGIN, [view.width, view.height]).astype(int)
    searched = shapely.transform(shown, lambda points: points - start).simplify(8).buffer(_MARGIN)
    return Rectangle(*start.tolist(), *(end - start).tolist()), searched


def _level_count(window: Rectangle, view: View, card: ModelCard) -> int:
    """Fine imagery gets a second coarse pass, where a ship can be thousands of pixels long."""
    most = 2
    if view.gsd is not None and card.gsd_range_m is not None:
        most += REDUCTION**2 * view.gsd / view.scale <= REDUCTION * card.gsd_range_m[1]
    shorter, longer = sorted(window[2:])
    return 1 + sum(
        longer > _LONGEST_WITHOUT_COARSE_PASS * REDUCTION**finer
        and shorter >= REDUCTION ** (finer + 1)
        for finer in range(most - 1)
    )
