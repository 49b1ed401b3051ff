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

MAX_ENLARGEMENT = 4.0
# A model copes with a scale or an aspect this far off, and resampling would only blur.
_TOLERANCE = 1.15
_SHORTEST_VISIBLE_PIXELS = 10


@dataclass(frozen=True)
class View:
    scene: Scene
    width: int
    height: int
    scale: float
    # Metres a pixel of the scene, where known.
    gsd: float | None
    warnings: list[str]

    @property
    def pixel_size(self) -> Floats:
        """The width and height of one of this view's pixels, in the scene's."""
        return np.array([self.scene.width / self.width, self.scene.height / self.height])

    def read(self, area: Rectangle) -> Pixels:
        across, down = self.pixel_size
        window = area.left * across, area.top * down, area.width * across, area.height * down
        return self.scene.read(*window, shape=(area.height, area.width))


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
        if options.scale is None and metres.max() / metres.min() > _TOLERANCE:
            extent = extent * metres / gsd

    scale = options.scale or 1.0
    if gsd is not None and card.gsd_range_m is not None:
        finest, coarsest = card.gsd_range_m
        if options.scale is None and not finest / _TOLERANCE <= gsd <= coarsest * _TOLERANCE:
            scale = gsd / min(max(gsd, finest), coarsest)
            if scale > MAX_ENLARGEMENT:
                raise OptionError(
                    f"{scene.source.name} is too coarse: it has {gsd:.3g} m a pixel, and "
                    f"{card.name} works at {finest:g} to {coarsest:g} m; set scale to try anyway"
                )
        if gsd > coarsest * _TOLERANCE:
            warnings.append(
                f"At {gsd:.3g} m a pixel, objects shorter than about "
                f"{_SHORTEST_VISIBLE_PIXELS * gsd:.0f} m cannot be seen, whatever the counts say."
            )
    width, height = np.maximum(np.round(extent * scale), 1).tolist()
    scene.source.check_pixels(int(width), int(height), " once enlarged")
    return View(scene, int(width), int(height), scale, gsd, warnings)
