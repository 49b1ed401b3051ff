"""Makes the card of a model that is about to be trained, with each class's size on the ground."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from skewbox.model.config import PRESETS, DetectorConfig
from skewbox.model.data.samples import class_order, match_classes
from skewbox.model.engine.recipe import RECIPES
from skewbox.model.errors import DataError, TrainingError
from skewbox.model.store.card import (
    ROOMY_OVERLAP,
    ROOMY_TILE_SIDES,
    ClassSize,
    ModelCard,
    read_card,
)
from skewbox.model.structures.boxes import Floats
from skewbox.service.datasets.dataset import Sample, Split, class_counts
from skewbox.service.inference.scales import GIANT

# Imagery is enlarged until the smallest class's larger objects are this many pixels long,
_ENLARGED_PIXELS = 13
# and may be reduced until a class's smaller objects are this many. Under that, some are lost.
_REDUCED_PIXELS = 32
# A credible object is within this factor of the measured extremes, where those rest on so many.
_MARGIN, _ENOUGH_OBJECTS = 3, 100
_LEAST_REFERENCE_OBJECTS = 3

_ONE_HEAD = {"added_heads": (), "first_head_classes": None}
_AFTER = ", after: "
_NANO_TILING: dict[str, Any] = {"tile_sides": ROOMY_TILE_SIDES, "tile_overlap": ROOMY_OVERLAP}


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
    if sample.raster.metres is not None or not references:
        return sample.raster.metres
    objects = sample.labels.objects(list(references))
    clear = objects[~objects.difficult]
    if len(clear) < _LEAST_REFERENCE_OBJECTS:
        return None
    return np.full(2, np.median(np.array([*references.values()])[clear.labels] / clear.boxes[:, 2]))


def _quantiles(sets: Sequence[_Measured], share: float) -> list[float]:
    return [float(np.quantile(own.lengths, share)) for own in sets]


def _rounded(value: float) -> float:
    return float(f"{value:.3g}")


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """What a user may set. None takes the default."""

    preset: str | None = None
    init: Path | None = None
    # Fields of the preset's `DetectorConfig` to change.
    changes: dict[str, Any] | None = None
    credit: str | None = None
    licence: str | None = None
    gsd_range: tuple[float, float] | None = None
    only_data_classes: bool = False


def new_card(name: str, training: Sequence[Split], choices: ModelOptions) -> ModelCard:
    counts, names = class_counts(training), ", ".join(split.name for split in training)
    if not counts:
        raise DataError(f"{names} has no object to learn from, other than difficult ones")
    if choices.preset is not None and choices.preset not in PRESETS:
        raise TrainingError(f"there is no preset {choices.preset}; use one of {', '.join(PRESETS)}")
    parent = read_card(choices.init) if choices.init else None
    preset = choices.preset or (parent.preset if parent else "nano")
    credit = choices.credit or names
    # The starting model, if its classes are kept.
    kept = None if choices.only_data_classes else parent
    inherited = kept.classes if kept else ()
    added = counts.keys() - match_classes(counts, inherited)
    classes = (*inherited, *class_order(added))
    objects = Counter(kept.training_objects if kept else {})
    objects |= Counter({classes[i]: counts[n] for n, i in match_classes(counts, classes).items()})
    thresholds: dict[str, Any] = {}
    if kept is not None:
        by_class = dict(zip(inherited, kept.min_scores, strict=True))
        thresholds = {"min_score": kept.min_score, "class_min_scores": by_class}
    if parent is not None and credit not in parent.training_data.split(_AFTER):
        credit += _AFTER + parent.training_data
    elif parent is not None:
        credit = parent.training_data
    config = _config(preset, parent).model_dump() | _ONE_HEAD | (choices.changes or {})
    network = DetectorConfig.model_validate(config)
    shown = tuple(sorted(set(match_classes(counts, classes).values())))
    if kept is not None and len(shown) < len(classes):
        network = _with_added_heads(kept, network, shown)
    return ModelCard(
        name=name,
        preset=preset,
        classes=classes,
        detector=network,
        **_NANO_TILING if preset == "nano" else {},
        gsd_range_m=choices.gsd_range or _gsd_range(training, kept),
        **measure_sizes(training, classes, RECIPES[preset].augmentation.scales, kept),
        **thresholds,
        training_data=credit,
        training_objects={name: objects[name] for name in classes if name in objects},
        # Fine-tuned weights stay bound by the terms of those they came from.
        licence=choices.licence or (parent.licence if parent else "not stated"),
    )


def _with_added_heads(
    parent: ModelCard, wanted: DetectorConfig, labels: tuple[int, ...]
) -> DetectorConfig:
    """Gives the data's classes heads of their own, so that the parent's others stay as they are."""
    network = parent.network
    if wanted != network.model_copy(update=_ONE_HEAD):
        raise TrainingError(
            f"the classes of {parent.name} that the data lacks can be kept only in the same "
            "network; leave its preset, crop size and blocks alone, or add --only-data-classes"
        )
    first = network.first_head_classes or len(parent.classes)
    heads = {"added_heads": (*network.added_heads, labels), "first_head_classes": first}
    return network.model_copy(update=heads)


def _config(preset: str, parent: ModelCard | None) -> DetectorConfig:
    if parent is None:
        return PRESETS[preset]
    inherited = parent.network
    if parent.preset == preset:
        return inherited
    return PRESETS[preset].model_copy(update={"input_scaling": inherited.input_scaling})


def _gsd_range(training: Sequence[Split], kept: ModelCard | None) -> tuple[float, float] | None:
    """An image with no known resolution could be of any, and so could a model's with no range."""
    gsds = [sample.raster.gsd for split in training for sample in split]
    known = [float(f"{gsd:.3g}") for gsd in gsds if gsd]
    if kept is None:
        return (min(known), max(known)) if len(known) == len(gsds) else None
    return kept.gsd_range_m and (min([*known, *kept.gsd_range_m]), max([*known, *kept.gsd_range_m]))
