"""The scales of a detection: the scene's resampling, and the level that finds each class."""

import math
from dataclasses import dataclass

import numpy as np

from skewbox.model.data.samples import class_key
from skewbox.model.store.card import ModelCard
from skewbox.model.structures.boxes import Flags, Floats
from skewbox.model.structures.detections import Detections
from skewbox.service.core.errors import OptionError
from skewbox.service.inference.options import DetectOptions
from skewbox.service.inference.tiling import REDUCTION, Rectangle
from skewbox.service.raster.reader import SceneReader

# In the finer pass's pixels. That pass is the better judge of anything shorter.
SHORTEST_LARGE_OBJECT = 160

# Under this many pixels long an object is a dot, and under the second it is seldom found.
_DOT_PIXELS, SHORTEST_FOUND_PIXELS = 6, 10
# No object is this many times its class's usual length.
GIANT = 8
# For a card that has not measured them: a usual length among each DOTA class's larger objects.
_DOTA_LENGTHS_M = {
    "small-vehicle": 4.5,
    "large-vehicle": 12,
    "swimming-pool": 12,
    "helicopter": 14,
    "tennis-court": 24,
    "storage-tank": 25,
    "basketball-court": 28,
    "plane": 40,
    "baseball-diamond": 40,
    "roundabout": 40,
    "harbor": 60,
    "bridge": 60,
    "soccer-ball-field": 100,
    "ship": 100,
    "ground-track-field": 170,
}
_DOTA_LENGTHS_BY_KEY = {class_key(name): metres for name, metres in _DOTA_LENGTHS_M.items()}

MAX_ENLARGEMENT = 4.0
# A model copes with a scale or an aspect this far off, and resampling would only blur.
_TOLERANCE = 1.15

# A level no longer than this holds no object that is too large for the model.
_LONGEST_WITHOUT_NEXT_LEVEL = 512


def _usual_length(card: ModelCard, name: str) -> float | None:
    return card.class_lengths_m.get(name) or _DOTA_LENGTHS_BY_KEY.get(class_key(name))


def too_small_to_see(card: ModelCard, gsd: float) -> list[str]:
    lengths = {name: _usual_length(card, name) for name in card.classes}
    return [name for name, metres in lengths.items() if metres and metres < _DOT_PIXELS * gsd]


def credible_lengths(card: ModelCard, name: str) -> tuple[float, float]:
    """The shortest and longest that an object of a class can be, in metres."""
    if name in card.class_sizes:
        return card.class_sizes[name].length_range_m
    return 0, GIANT * (_usual_length(card, name) or math.inf)


def gains_from_enlarging(card: ModelCard, gsd: float) -> bool:
    """Says whether the smallest class can still be seen. Without sizes, any class might gain."""
    return not (card.class_sizes and too_small_to_see(card, gsd))


@dataclass(frozen=True)
class Scaling:
    """How a scene is resampled to the ground resolution that the model works at."""

    width: int
    height: int
    # The width and height of one resampled pixel, in the scene's.
    pixel_size: Floats
    scale: float
    # Metres a pixel of the scene, where known.
    gsd: float | None
    unseen_classes: list[str]
    warnings: list[str]


def choose_scaling(scene: SceneReader, card: ModelCard, options: DetectOptions) -> Scaling:
    gsd, warnings = options.gsd, list(scene.warnings)
    extent = np.array([scene.width, scene.height])
    if scene.georeferencing is not None:
        metres = scene.georeferencing.pixel_size(scene.width, scene.height)
        gsd = math.sqrt(metres.prod())
        if options.gsd is not None:
            warnings.append(
                f"gsd was not used, since the image's location gives {gsd:.3g} m a pixel."
            )
        # Longitude and latitude grids squash objects, by half at 60° north.
        if options.scale is None and metres.max() / metres.min() > _TOLERANCE:
            extent = extent * metres / gsd

    scale = options.scale or (1.0 if gsd is None else _scale_for(gsd, card, scene.source.name))
    unseen: list[str] = []
    if gsd is not None:
        # Enlarging adds no detail, and shrinking takes some away.
        seen_at = gsd / min(scale, 1)
        unseen = [n for n in too_small_to_see(card, seen_at) if n in (options.classes or [n])]
        if unseen or (card.gsd_range_m and seen_at > card.gsd_range_m[1] * _TOLERANCE):
            warnings.append(_coarseness_warning(seen_at, unseen))
    size = np.maximum(np.round(extent * scale), 1)
    pixel_size = np.array([scene.width, scene.height]) / size
    return Scaling(int(size[0]), int(size[1]), pixel_size, scale, gsd, unseen, warnings)


def _scale_for(gsd: float, card: ModelCard, name: str) -> float:
    if card.gsd_range_m is None:
        return 1.0
    finest, coarsest = card.gsd_range_m
    if gsd < finest / _TOLERANCE:
        return gsd / finest
    if gsd > coarsest * MAX_ENLARGEMENT or (
        gsd > coarsest * _TOLERANCE and too_small_to_see(card, gsd) == [*card.classes]
    ):
        raise OptionError(
            f"{name} is too coarse: it has {gsd:.3g} m a pixel, and {card.name} works at "
            f"{finest:g} to {coarsest:g} m; set scale to try anyway"
        )
    enlarge_to = card.enlarge_to_m if gains_from_enlarging(card, gsd) else None
    scale = gsd / (enlarge_to or coarsest)
    return min(scale, MAX_ENLARGEMENT) if scale > _TOLERANCE else 1.0


def _coarseness_warning(gsd: float, unseen: list[str]) -> str:
    named = f" Too small to count here: {', '.join(unseen)}." if unseen else ""
    return (
        f"At {gsd:.3g} m a pixel, objects shorter than about {SHORTEST_FOUND_PIXELS * gsd:.0f} m "
        f"cannot be seen, whatever the counts say.{named}"
    )


@dataclass(frozen=True)
class Levels:
    """A pyramid over the resampled scene. No class's objects depend on which others are wanted."""

    # For each class, the level that finds all but its largest objects.
    first: tuple[int, ...]
    # For each level and class, the shortest and longest box that is reported, in that level's
    # pixels. The range is empty for a class that the level does not search.
    lengths: tuple[tuple[tuple[float, float], ...], ...]

    @property
    def count(self) -> int:
        """The levels up to the last that is run, since each is made from the one before."""
        return max((i + 1 for i in range(len(self.lengths)) if self.is_searched(i)), default=0)

    def is_searched(self, level: int) -> bool:
        return any(shortest < longest for shortest, longest in self.lengths[level])

    def reported(self, found: Detections, level: int) -> Flags:
        shortest, longest = np.array(self.lengths[level])[found.labels].T
        return (shortest <= found.boxes[:, 2]) & (found.boxes[:, 2] < longest)


def plan_levels(
    window: Rectangle, scaling: Scaling, card: ModelCard, options: DetectOptions
) -> Levels:
    # Metres a pixel of the resampled scene.
    gsd = scaling.gsd and scaling.gsd / scaling.scale
    # A user who sets the scale wants the classes searched at it.
    sizes = card.class_sizes if gsd and options.scale is None else {}
    factors = [REDUCTION**level for level in range(_level_count(window, gsd, card))]

    def first_level(name: str) -> int:
        coarsest = sizes[name].reduce_to_m if name in sizes else 0
        return sum(factor * (gsd or math.inf) <= coarsest for factor in factors[1:])

    def lengths(name: str, level: int) -> tuple[float, float]:
        is_unseen = name in sizes and name in scaling.unseen_classes
        if is_unseen or name not in (options.classes or [name]) or level < first_level(name):
            return 0, 0
        # A card that has not measured a class has only a rough size, which is enough to stop a
        # coarser level from taking a roof for a giant car.
        if gsd is None or not (level or name in card.class_sizes):
            return 0, math.inf
        shortest, longest = (metres / gsd for metres in credible_lengths(card, name))
        if level > first_level(name) and longest <= SHORTEST_LARGE_OBJECT * factors[level - 1]:
            return 0, 0
        return shortest / factors[level], longest / factors[level]

    return Levels(
        tuple(map(first_level, card.classes)),
        tuple(tuple(lengths(name, i) for name in card.classes) for i in range(len(factors))),
    )


def _level_count(window: Rectangle, gsd: float | None, card: ModelCard) -> int:
    """Counts the levels. Fine imagery gets a third, since a ship in it is thousands of pixels."""
    is_fine = gsd and card.gsd_range_m and REDUCTION * gsd <= min(card.gsd_range_m[1], 1.0)
    shorter, longer = sorted(window[2:])
    return 1 + sum(
        longer > _LONGEST_WITHOUT_NEXT_LEVEL * REDUCTION**finer
        and shorter >= REDUCTION ** (finer + 1)
        for finer in range(2 if is_fine else 1)
    )
