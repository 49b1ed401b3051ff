"""How large each class is on the ground, and so what can be seen at a resolution."""

import math

from skewbox.model.card import ModelCard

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


def _usual_length(card: ModelCard, name: str) -> float | None:
    return card.class_lengths_m.get(name) or _DOTA_LENGTHS_M.get(name.replace(" ", "-"))


def too_small_to_see(card: ModelCard, gsd: float) -> list[str]:
    lengths = {name: _usual_length(card, name) for name in card.classes}
    return [name for name, metres in lengths.items() if metres and metres < _DOT_PIXELS * gsd]


def credible_lengths(card: ModelCard, name: str) -> tuple[float, float]:
    """The shortest and longest that an object of a class can be, in metres."""
    if name in card.class_sizes:
        return card.class_sizes[name].length_range_m
    return 0, GIANT * (_usual_length(card, name) or math.inf)


def gains_from_enlarging(card: ModelCard, gsd: float) -> bool:
    """Only the smallest class does, while it can be seen. Without its size, every class might."""
    return not (card.class_sizes and too_small_to_see(card, gsd))
