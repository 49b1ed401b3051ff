"""A scene resampled to the ground resolution that the model works at."""

import math
from dataclasses import dataclass

import numpy as np

from skewbox.model.boxes import Floats, Pixels
from skewbox.model.card import ModelCard
from skewbox.service.scene.errors import OptionError
from skewbox.service.scene.options import DetectOptions
from skewbox.service.scene.scene import Scene
from skewbox.service.scene.tiling import Rectangle
from skewbox.service.scene.visibility import (
    SHORTEST_FOUND_PIXELS,
    gains_from_enlarging,
    too_small_to_see,
)

MAX_ENLARGEMENT = 4.0
# A model copes with a scale or an aspect this far off, and resampling would only blur.
TOLERANCE = 1.15


@dataclass(frozen=True)
class View:
    scene: Scene
    width: int
    height: int
    scale: float
    # Metres a pixel of the scene, where known.
    gsd: float | None
    unseen_classes: list[str]
    warnings: list[str]

    @property
    def pixel_size(self) -> Floats:
        """The width and height of one of this view's pixels, in the scene's."""
        return np.array([self.scene.width / self.width, self.scene.height / self.height])

    def read(self, area: Rectangle) -> Pixels:
        return self.scene.read(*self._in_scene(area), shape=(area.height, area.width))

    def read_stored(self, area: Rectangle) -> Pixels | None:
        """None where a sparse file stores nothing."""
        return self.read(area) if self.scene.stores(*self._in_scene(area)) else None

    def _in_scene(self, area: Rectangle) -> tuple[float, float, float, float]:
        across, down = self.pixel_size
        return area.left * across, area.top * down, area.width * across, area.height * down


def choose_view(scene: Scene, card: ModelCard, options: DetectOptions) -> View:
    gsd, warnings = options.gsd, list(scene.warnings)
    extent = np.array([scene.width, scene.height])
    if scene.location is not None:
        metres = scene.location.pixel_size(scene.width, scene.height)
        gsd = math.sqrt(metres.prod())
        if options.gsd is not None:
            warnings.append(
                f"gsd was not used, since the image's location gives {gsd:.3g} m a pixel."
            )
        # Longitude and latitude grids squash objects, by half at 60° north.
        if options.scale is None and metres.max() / metres.min() > TOLERANCE:
            extent = extent * metres / gsd

    scale = options.scale or (1.0 if gsd is None else _scale_for(gsd, card, scene.source.name))
    unseen: list[str] = []
    if gsd is not None:
        # Enlarging adds no detail, and shrinking takes some away.
        seen_at = gsd / min(scale, 1)
        unseen = [n for n in too_small_to_see(card, seen_at) if n in (options.classes or [n])]
        if unseen or (card.gsd_range_m and seen_at > card.gsd_range_m[1] * TOLERANCE):
            warnings.append(_coarseness_warning(seen_at, unseen))
    width, height = np.maximum(np.round(extent * scale), 1).tolist()
    return View(scene, int(width), int(height), scale, gsd, unseen, warnings)


def _scale_for(gsd: float, card: ModelCard, name: str) -> float:
    if card.gsd_range_m is None:
        return 1.0
    finest, coarsest = card.gsd_range_m
    if gsd < finest / TOLERANCE:
        return gsd / finest
    if gsd > coarsest * MAX_ENLARGEMENT or (
        gsd > coarsest * TOLERANCE and too_small_to_see(card, gsd) == [*card.classes]
    ):
        raise OptionError(
            f"{name} is too coarse: it has {gsd:.3g} m a pixel, and {card.name} works at "
            f"{finest:g} to {coarsest:g} m; set scale to try anyway"
        )
    enlarge_to = card.enlarge_to_m if gains_from_enlarging(card, gsd) else None
    scale = gsd / (enlarge_to or coarsest)
    return min(scale, MAX_ENLARGEMENT) if scale > TOLERANCE else 1.0


def _coarseness_warning(gsd: float, unseen: list[str]) -> str:
    named = f" Too small to count here: {', '.join(unseen)}." if unseen else ""
    return (
        f"At {gsd:.3g} m a pixel, objects shorter than about {SHORTEST_FOUND_PIXELS * gsd:.0f} m "
        f"cannot be seen, whatever the counts say.{named}"
    )
