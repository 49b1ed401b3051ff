"""How large each class is on the ground, and so what can be seen at a resolution."""

import math

from skewbox.model.card import ModelCard

# Under this many pixels long an object is a dot, and under the second it is seldom found.
_DOT_PIXELS, SHORTEST_FOUND_PIXELS = 6, 10
# No object is this many times its class's usual length.
_GIANT = 8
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


def longest_credible(card: ModelCard) -> list[float]:
    """In metres, for each class."""
    return [_GIANT * (_usual_length(card, name) or math.inf) for name in card.classes]
