"""The card of a model that is about to be trained."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from skewbox.model.card import ROOMY_OVERLAP, ROOMY_TILE_SIDES, ModelCard, read_card
from skewbox.model.config import PRESETS, DetectorConfig
from skewbox.model.data.dota import class_order
from skewbox.model.data.labels import match_classes
from skewbox.model.errors import DataError, TrainingError
from skewbox.model.training.recipe import RECIPES
from skewbox.service.learning.datasets import Split, class_counts
from skewbox.service.learning.sizes import measure_sizes

_AFTER = ", after: "
_NANO_TILING: dict[str, Any] = {"tile_sides": ROOMY_TILE_SIDES, "tile_overlap": ROOMY_OVERLAP}


@dataclass(frozen=True, kw_only=True)
class ModelChoices:
    """What a user may set. None takes the default."""

    preset: str | None = None
    init: Path | None = None
    # Fields of the preset's `DetectorConfig` to change.
    changes: dict[str, Any] | None = None
    credit: str | None = None
    licence: str | None = None
    gsd_range: tuple[float, float] | None = None
    only_data_classes: bool = False


def new_card(name: str, training: Sequence[Split], choices: ModelChoices) -> ModelCard:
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
    config = _config(preset, parent).model_dump() | (choices.changes or {})
    return ModelCard(
        name=name,
        preset=preset,
        classes=classes,
        detector=DetectorConfig.model_validate(config),
        **_NANO_TILING if preset == "nano" else {},
        gsd_range_m=choices.gsd_range or _gsd_range(training, kept),
        **measure_sizes(training, classes, RECIPES[preset].augmentation.scales, kept),
        **thresholds,
        training_data=credit,
        training_objects={name: objects[name] for name in classes if name in objects},
        # Fine-tuned weights stay bound by the terms of those they came from.
        licence=choices.licence or (parent.licence if parent else "not stated"),
    )


def _config(preset: str, parent: ModelCard | None) -> DetectorConfig:
    if parent is None:
        return PRESETS[preset]
    inherited = parent.detector
    if parent.preset == preset:
        return inherited
    return PRESETS[preset].model_copy(update={"input_scaling": inherited.input_scaling})


def _gsd_range(training: Sequence[Split], kept: ModelCard | None) -> tuple[float, float] | None:
    """An image with no known resolution could be of any, and so could a model's with no range."""
    gsds = [sample.frame.gsd for split in training for sample in split]
    known = [float(f"{gsd:.3g}") for gsd in gsds if gsd]
    if kept is None:
        return (min(known), max(known)) if len(known) == len(gsds) else None
    return kept.gsd_range_m and (min([*known, *kept.gsd_range_m]), max([*known, *kept.gsd_range_m]))
