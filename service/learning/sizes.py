"""Measures each class's length on the ground, from which a search plans its scales."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from skewbox.model.boxes import Floats
from skewbox.model.card import ClassSize, ModelCard
from skewbox.service.learning.datasets import Sample, Split
from skewbox.service.scene.visibility import GIANT

# Imagery is enlarged until the smallest class's larger objects are this many pixels long,
_ENLARGED_PIXELS = 13
# and may be reduced until a class's smaller objects are this many.
_REDUCED_PIXELS = 9
# A credible object is within this factor of the measured extremes, where those rest on so many.
_MARGIN, _ENOUGH_OBJECTS = 3, 100
_LEAST_REFERENCE_OBJECTS = 3


@dataclass(frozen=True)
class _Measured:
    """One class in one set."""

    lengths: Floats
    # The finest and coarsest metres a pixel at which training often shows it.
    shown: tuple[float, float]


def measure_sizes(
    splits: Sequence[Split],
    classes: Sequence[str],
    scales: tuple[float, float],
    parent: ModelCard | None,
) -> dict[str, Any]:
    """A card's fields on sizes. `scales` are the augmentation's, and `parent` widens the result.

    Each set is measured apart, so that a marina's many boats do not hide a port's few ships.
    """
    measured = defaultdict(list)
    for split in splits:
        for label, own in _measure(split, classes, split.options.scales or scales).items():
            measured[classes[label]].append(own)
    lengths = dict(parent.class_lengths_m) if parent else {}
    sizes = dict(parent.class_sizes) if parent else {}
    enlarge_to = [parent.enlarge_to_m] if parent and parent.enlarge_to_m else []
    for name, sets in measured.items():
        # The larger objects say whether a class can be seen at all.
        longer = max(_quantiles(sets, 0.9))
        lengths[name] = _rounded(max(longer, lengths.get(name, 0)))
        sizes[name] = _class_size(sets, sizes.get(name))
        wanted, finest = lengths[name] / _ENLARGED_PIXELS, min(own.shown[0] for own in sets)
        if wanted < max(own.shown[1] for own in sets):
            enlarge_to.append(_rounded(max(wanted, finest)))
    return {
        "class_lengths_m": {name: lengths[name] for name in classes if name in lengths},
        "class_sizes": {name: sizes[name] for name in classes if name in sizes},
        "enlarge_to_m": min(enlarge_to, default=None),
    }


def _class_size(sets: Sequence[_Measured], inherited: ClassSize | None) -> ClassSize:
    margin = _MARGIN if sum(len(own.lengths) for own in sets) >= _ENOUGH_OBJECTS else GIANT
    shortest, longest = min(_quantiles(sets, 0.005)) / margin, max(_quantiles(sets, 0.995)) * margin
    # A network finds a class only at the scales at which it has been shown it.
    shown = max(own.shown[1] for own in sets)
    reduce_to = min(min(_quantiles(sets, 0.05)) / _REDUCED_PIXELS, shown)
    if inherited is not None:
        shortest = min(shortest, inherited.length_range_m[0])
        longest = max(longest, inherited.length_range_m[1])
        reduce_to = min(reduce_to, inherited.reduce_to_m)
    return ClassSize(
        length_range_m=(_rounded(shortest), _rounded(longest)), reduce_to_m=_rounded(reduce_to)
    )


def _measure(
    split: Split, classes: Sequence[str], scales: tuple[float, float]
) -> dict[int, _Measured]:
    rows = [np.empty((0, 3))]
    for sample in split:
        if (metres := _metres(sample, split.options.reference_lengths_m)) is not None:
            objects = sample.labels.objects(classes, metres)
            clear = objects[~objects.difficult]
            gsd = np.full(len(clear), math.sqrt(metres.prod()))
            rows.append(np.column_stack([clear.labels, clear.boxes[:, 2], gsd]))
    labels, lengths, gsds = np.concatenate(rows).T
    # Three crops in four are scaled within the middle half of the logarithmic range.
    least, most = np.exp(np.quantile(np.log(scales), [0.25, 0.75]))
    measured = {}
    for label in np.unique(labels):
        finest, coarsest = np.quantile(gsds[labels == label], [0.05, 0.95])
        measured[int(label)] = _Measured(
            lengths[labels == label], (finest / most, coarsest / least)
        )
    return measured


def _metres(sample: Sample, references: dict[str, float]) -> Floats | None:
    """Across and down a pixel: as known, or as the objects of a usual length in it suggest."""
    if sample.frame.metres is not None or not references:
        return sample.frame.metres
    objects = sample.labels.objects(list(references))
    clear = objects[~objects.difficult]
    if len(clear) < _LEAST_REFERENCE_OBJECTS:
        return None
    return np.full(2, np.median(np.array([*references.values()])[clear.labels] / clear.boxes[:, 2]))


def _quantiles(sets: Sequence[_Measured], share: float) -> list[float]:
    return [float(np.quantile(own.lengths, share)) for own in sets]


def _rounded(value: float) -> float:
    return float(f"{value:.3g}")
