"""Starts a run, and carries it from its checkpoint to its last step on every core."""

import contextlib
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import distributed

from skewbox.model.card import read_card
from skewbox.model.cores import usable_cores
from skewbox.model.data.crops import CropSampler
from skewbox.model.data.labelled import TrainingSet
from skewbox.model.errors import SkewboxError
from skewbox.model.network.detector import Detector
from skewbox.model.training.checkpoint import Run, load_checkpoint, save_checkpoint
from skewbox.model.training.curves import open_curves
from skewbox.model.training.distillation import Teacher
from skewbox.model.training.optimisers import learning_rate
from skewbox.model.training.processes import from_leader, is_leader, own_group, rank_and_count
from skewbox.model.training.recipe import Recipe
from skewbox.model.training.schedule import check_shares, least_batch
from skewbox.model.training.trainer import Trainer
from skewbox.model.weights import copy_weights, load_detector

CHECKPOINT_SECONDS = 30

# Told the steps done, the steps in all, and the last loss.
OnStep = Callable[[int, int, float], None]


def start_run(folder: Path, sets: Sequence[TrainingSet], run: Run, init: Path | None) -> None:
    """Writes the checkpoint of step 0, from the model `init` or else from ImageNet weights."""
    torch.manual_seed(run.seed)
    card = run.card
    detector = Detector(
        config=card.detector, class_count=len(card.classes), pretrained=init is None
    )
    teacher = _teacher(run)
    if init is not None:
        source, classes = load_detector(init), read_card(init).classes
        for target in (detector, teacher.detector) if teacher else (detector,):
            copy_weights(source, classes, target, card.classes)
    folder.mkdir(parents=True, exist_ok=True)
    save_checkpoint(folder, run, _trainer(run, detector, teacher, sets).state())


def finish_run(folder: Path, sets: Sequence[TrainingSet], on_step: OnStep) -> Detector:
    """Trains from the checkpoint in `folder`, keeping it up to date, and returns the result."""
    run, trainer = _restore(folder, sets)
    check_shares(run.recipe.batch_size, rank_and_count()[1])
    if not is_leader():
        _follow(trainer)
    elif trainer.step < run.steps:
        helpers = own_group(_process_count(run.recipe), partial(_prepare_helper, folder, sets))
        with helpers, open_curves(folder, trainer.step + 1) as record:
            saved = time.monotonic()
            while trainer.step < run.steps:
                rate = learning_rate(run.recipe, trainer.step, run.steps)
                loss = trainer.advance()
                parts = {f"loss/{name}": value for name, value in trainer.losses.items()}
                record(trainer.step, {"loss/total": loss, "learning_rate": rate} | parts)
                if trainer.step == run.steps or time.monotonic() - saved > CHECKPOINT_SECONDS:
                    save_checkpoint(folder, run, trainer.state())
                    saved = time.monotonic()
                on_step(trainer.step, run.steps, loss)
    return trainer.averaged


def _teacher(run: Run) -> Teacher | None:
    if run.teacher is None:
        return None
    classes = run.card.classes
    detector = Detector(config=run.teacher, class_count=len(classes))
    return Teacher(detector, [classes.index(name) for name in run.kept_classes])


def _trainer(
    run: Run, detector: Detector, teacher: Teacher | None, sets: Sequence[TrainingSet]
) -> Trainer:
    size, augmentation = run.card.detector.training_size, run.recipe.augmentation
    crops = CropSampler(sets, size=size, augmentation=augmentation, seed=run.seed)
    return Trainer(
        detector=detector,
        crops=crops,
        recipe=run.recipe,
        steps=run.steps,
        mixed_precision=run.mixed_precision,
        teacher=teacher,
    )


def _restore(folder: Path, sets: Sequence[TrainingSet]) -> tuple[Run, Trainer]:
    run, state = from_leader(partial(load_checkpoint, folder))
    detector = Detector(config=run.card.detector, class_count=len(run.card.classes))
    trainer = _trainer(run, detector, _teacher(run), sets)
    trainer.restore(state)
    return run, trainer


def _process_count(recipe: Recipe) -> int:
    """Small convolutions share a core's work poorly, so processes are much faster than threads."""
    if torch.cuda.is_available() or distributed.is_initialized():
        return 1
    most = max(1, min(usable_cores(), recipe.batch_size // least_batch(recipe)))
    return max(count for count in range(1, most + 1) if recipe.batch_size % count == 0)


def _prepare_helper(folder: Path, sets: Sequence[TrainingSet]) -> Callable[[], None]:
    return partial(_follow, _restore(folder, sets)[1])


def _follow(trainer: Trainer) -> None:
    # The leader finds the same error, and reports it.
    with contextlib.suppress(SkewboxError):
        while trainer.step < trainer.steps:
            trainer.advance()
