"""The card of a model that is about to be trained."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from skewbox.model.card import ROOMY_OVERLAP, ROOMY_TILE_SIDES, ModelCard, read_card
from skewbox.model.config import PRESETS, DetectorConfig
from skewbox.model.data.dota import class_order
from skewbox.model.errors import DataError, TrainingError
from skewbox.service.learning.datasets import Split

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


def new_card(name: str, training: Split, choices: ModelChoices) -> ModelCard:
    counts = training.counts()
    if not counts:
        raise DataError(f"{training.name} has no object to learn from, other than difficult ones")
    if choices.preset is not None and choices.preset not in PRESETS:
        raise TrainingError(f"there is no preset {choices.preset}; use one of {', '.join(PRESETS)}")
    parent = read_card(choices.init) if choices.init else None
    preset = choices.preset or (parent.preset if parent else "nano")
    credit = choices.credit or training.name
    classes = class_order(set(counts))
    return ModelCard(
        name=name,
        preset=preset,
        classes=classes,
        detector=_config(preset, parent).model_copy(update=choices.changes),
        **_NANO_TILING if preset == "nano" else {},
        gsd_range_m=choices.gsd_range or _gsd_range(training),
        class_lengths_m=_class_lengths(training, classes),
        training_data=f"{credit}, after: {parent.training_data}" if parent else credit,
        training_objects={name: counts[name] for name in classes},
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


def _gsd_range(training: Split) -> tuple[float, float] | None:
    """An image with no location could be of any resolution."""
    known = [float(f"{sample.frame.gsd:.3g}") for sample in training if sample.frame.gsd]
    return (min(known), max(known)) if len(known) == len(training.samples) else None


def _class_lengths(training: Split, classes: tuple[str, ...]) -> dict[str, float]:
    lengths = defaultdict(list)
    for sample in training:
        if sample.frame.metres is not None:
            objects = sample.labels.objects(classes, sample.frame.metres)
            clear = objects[~objects.difficult]
            for label, length in zip(clear.labels, clear.boxes[:, 2], strict=True):
                lengths[label].append(length)
    # The larger objects say whether a class can be seen at all, and what size is past belief.
    return {classes[i]: float(f"{np.quantile(lengths[i], 0.9):.3g}") for i in sorted(lengths)}
