"""Fits a preset's recipe to the amount of data, the starting weights and the processes."""

import math
from dataclasses import dataclass

from skewbox.model.errors import TrainingError
from skewbox.model.training.recipe import Recipe

# Batch norm needs about this many crops in each process for steady statistics.
_MIN_NORM_BATCH = 8
# A few images make an epoch so short that the usual number of epochs would teach nothing.
_MIN_STEPS, _MIN_TUNING_STEPS = 1000, 400
_MAX_WARMUP_SHARE = 0.1
# Distillation holds the kept classes only on imagery like the data's. This holds them elsewhere.
_KEEPING = {"frozen_stages": 4, "frozen_norms": True, "weight_decay": 0.0}


@dataclass(frozen=True, kw_only=True)
class Choices:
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
    choices: Choices,
    *,
    crops_an_epoch: float,
    fine_tuning: bool,
    processes: int,
    keeping: bool = False,
) -> tuple[Recipe, int]:
    """The recipe to follow, and the number of steps.

    `keeping` is for a starting model with classes that the data does not show.
    """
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
    if keeping:
        changes |= _KEEPING
    return recipe.model_copy(update=changes), steps


def check_shares(batch_size: int, processes: int) -> None:
    if batch_size % processes:
        raise TrainingError(
            f"a batch of {batch_size} cannot be shared evenly between {processes} processes"
        )
