"""Each preset's training recipe, and its fitting to the data and the machine."""

import math
from dataclasses import dataclass
from typing import Literal

from skewbox.model.config import Record
from skewbox.model.data.augmentation import Augmentation
from skewbox.model.engine.assigners import RoiSampling
from skewbox.model.errors import TrainingError

MixedPrecision = Literal["auto", "bf16", "fp16", "off"]

# Batch norm needs about this many crops in each process for steady statistics.
_MIN_NORM_BATCH = 8
# A few images make an epoch so short that the usual number of epochs would teach nothing.
_MIN_STEPS, _MIN_TUNING_STEPS = 1000, 400
_MAX_WARMUP_SHARE = 0.1


class Recipe(Record):
    # An epoch shows as many pixels as the data holds.
    epochs: float = 12
    batch_size: int = 2
    augmentation: Augmentation = Augmentation()

    optimiser: Literal["sgd", "muon"] = "sgd"
    learning_rate: float = 0.005
    weight_decay: float = 1e-4
    warmup_steps: int = 500
    decay: Literal["steps", "linear"] = "steps"
    max_gradient_norm: float = 35.0
    # The share of the run that the saved weights are averaged over.
    averaged_share: float = 0.0

    # The stem never trains, and nor do this many stages after it.
    frozen_stages: int = 1
    frozen_backbone_norms: bool = True

    # Assigns anchors by how well their proposals fit, and makes scores and box losses follow IoU.
    overlap_aware: bool = False
    proposals_per_level: int = 2000
    proposal_max_iou: float = 0.8
    rois: RoiSampling = RoiSampling()


_NANO = Recipe(
    epochs=40,
    batch_size=16,
    augmentation=Augmentation(
        scales=(0.32, 2.3),
        rotation_rate=0.4,
        split_rate=0.6,
        focus_rate=0.75,
        colour_rate=0.7,
        grey_rate=0.25,
        hue_rate=0.12,
        blur_rate=0.1,
        tone_rate=0.25,
        noise_rate=0.06,
        cloud_rate=0.03,
    ),
    optimiser="muon",
    learning_rate=0.002,
    weight_decay=0.05,
    warmup_steps=100,
    decay="linear",
    max_gradient_norm=10.0,
    averaged_share=0.02,
    frozen_stages=0,
    frozen_backbone_norms=False,
    overlap_aware=True,
    proposals_per_level=250,
    proposal_max_iou=0.6,
    rois=RoiSampling(
        count=96, positive_share=0.5, positive_iou=0.35, jitter=0.1, prefer_informative=True
    ),
)

RECIPES = {"orcnn-r50": Recipe(), "eupea-r50": Recipe(), "ad3i-r50": Recipe(), "nano": _NANO}


@dataclass(frozen=True, kw_only=True)
class ScheduleOptions:
    """What a user may set. None takes the default."""

    epochs: float | None = None
    steps: int | None = None
    batch_size: int | None = None
    learning_rate: float | None = None


def least_batch(recipe: Recipe) -> int:
    """The fewest crops that one process should take."""
    return 1 if recipe.frozen_backbone_norms else _MIN_NORM_BATCH


def plan(
    recipe: Recipe,
    choices: ScheduleOptions,
    *,
    crops_an_epoch: float,
    fine_tuning: bool,
    processes: int,
) -> tuple[Recipe, int]:
    """The recipe to follow, and the number of steps."""
    rate, batch_size = recipe.learning_rate, choices.batch_size
    if batch_size is None:
        batch_size = processes * max(math.ceil(recipe.batch_size / processes), least_batch(recipe))
        # The linear scaling rule is SGD's. Muon's steps have one size whatever the batch.
        rate *= batch_size / recipe.batch_size if recipe.optimiser == "sgd" else 1
    check_shares(batch_size, processes)
    epochs = choices.epochs or recipe.epochs
    steps = math.ceil(epochs * crops_an_epoch / batch_size)
    # The papers' recipes stay as published. Ours is long because it starts from ImageNet.
    is_brief = fine_tuning and recipe.optimiser == "muon"
    if is_brief:
        rate /= 2
    if choices.steps is not None:
        steps = choices.steps
    elif choices.epochs is None:
        least = _MIN_TUNING_STEPS if is_brief else _MIN_STEPS
        steps = max(least, round(math.sqrt(least * steps)) if is_brief else steps)
    changes = {
        "epochs": steps * batch_size / crops_an_epoch,
        "batch_size": batch_size,
        "learning_rate": choices.learning_rate or rate,
        "warmup_steps": min(recipe.warmup_steps, math.ceil(_MAX_WARMUP_SHARE * steps)),
    }
    return recipe.model_copy(update=changes), steps


def check_shares(batch_size: int, processes: int) -> None:
    if batch_size % processes:
        raise TrainingError(
            f"a batch of {batch_size} cannot be shared evenly between {processes} processes"
        )
