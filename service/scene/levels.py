"""The levels of the image pyramid that a search runs, and the classes that each one reports."""

import math
from dataclasses import dataclass
from itertools import accumulate, pairwise
from operator import mul

import numpy as np

from skewbox.model.boxes import Flags
from skewbox.model.card import ModelCard
from skewbox.model.detections import Detections
from skewbox.service.scene.coarse import SHORTEST_LARGE_OBJECT
from skewbox.service.scene.options import DetectOptions
from skewbox.service.scene.tiling import Rectangle
from skewbox.service.scene.view import TOLERANCE, View
from skewbox.service.scene.visibility import credible_lengths

_REDUCTION = 4
# After a view that was enlarged for small objects, the next level suits those that are not small.
_REDUCTION_AFTER_ENLARGING = 2
REDUCTIONS = (_REDUCTION, _REDUCTION_AFTER_ENLARGING)
# A level no longer than this holds no object that is too large for the model.
_LONGEST_WITHOUT_NEXT_LEVEL = 512


@dataclass(frozen=True)
class Levels:
    """Level 0 is the view. A class's objects do not depend on which others are asked for."""

    # The factor by which each level is smaller than the view.
    factors: tuple[int, ...]
    # For each class, the level that finds all but its largest objects.
    first: tuple[int, ...]
    # For each level and class, the shortest and longest box that is reported, in that level's
    # pixels. The range is empty for a class that the level does not search.
    lengths: tuple[tuple[tuple[float, float], ...], ...]

    @property
    def factors_needed(self) -> tuple[int, ...]:
        """Those up to the last level that is searched, since each level is made from the last."""
        searched = [level for level in range(len(self.factors)) if self.is_searched(level)]
        return self.factors[: max(searched, default=-1) + 1]

    def is_searched(self, level: int) -> bool:
        return any(shortest < longest for shortest, longest in self.lengths[level])

    def reported(self, found: Detections, level: int) -> Flags:
        shortest, longest = np.array(self.lengths[level])[found.labels].T
        return (shortest <= found.boxes[:, 2]) & (found.boxes[:, 2] < longest)


def plan_levels(window: Rectangle, view: View, card: ModelCard, options: DetectOptions) -> Levels:
    # Metres a pixel of the view.
    gsd = view.gsd and view.gsd / view.scale
    # A user who sets the scale wants the classes searched at it.
    sizes = card.class_sizes if gsd and options.scale is None else {}
    factors = _factors(window, gsd, card, was_enlarged=bool(sizes) and view.scale > 1)

    def first_level(name: str) -> int:
        coarsest = sizes[name].reduce_to_m * TOLERANCE if name in sizes else 0
        return sum(factor * (gsd or math.inf) <= coarsest for factor in factors[1:])

    def lengths(name: str, level: int) -> tuple[float, float]:
        is_unseen = name in sizes and name in view.unseen_classes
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
        factors,
        tuple(map(first_level, card.classes)),
        tuple(tuple(lengths(name, i) for name in card.classes) for i in range(len(factors))),
    )


def _factors(
    window: Rectangle, gsd: float | None, card: ModelCard, was_enlarged: bool
) -> tuple[int, ...]:
    """Fine imagery gets a third level, since a ship in it can be thousands of pixels long."""
    steps = [_REDUCTION_AFTER_ENLARGING, _REDUCTION] if was_enlarged else [_REDUCTION]
    if gsd and card.gsd_range_m and _REDUCTION * gsd <= min(card.gsd_range_m[1], 1.0):
        steps = [steps[0], _REDUCTION]
    factors = [*accumulate(steps, mul, initial=1)]
    shorter, longer = sorted(window[2:])
    count = sum(
        longer > _LONGEST_WITHOUT_NEXT_LEVEL * finer and shorter >= coarser
        for finer, coarser in pairwise(factors)
    )
    return tuple(factors[: count + 1])
