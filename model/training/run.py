"""Starts a run, and carries it from its checkpoint to its last step on every core."""

import contextlib
import math
import multiprocessing
import os
import signal
import socket
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import cv2
import torch
from torch import distributed

from skewbox.model.card import ModelCard, read_card
from skewbox.model.cores import usable_cores
from skewbox.model.data.crops import CropSampler
from skewbox.model.data.labelled import LabelledImage
from skewbox.model.errors import SkewboxError, TrainingError
from skewbox.model.network.detector import Detector
from skewbox.model.training.checkpoint import Run, data_digest, load_checkpoint, save_checkpoint
from skewbox.model.training.recipe import Recipe
from skewbox.model.training.trainer import Trainer
from skewbox.model.weights import copy_weights, load_detector

CHECKPOINT_SECONDS = 30
# Batch norm needs about this many crops in each process for steady statistics.
_MIN_NORM_BATCH = 8

# Told the steps done, the steps in all, and the last loss.
OnStep = Callable[[int, int, float], None]


def start_run(
    folder: Path,
    images: Sequence[LabelledImage],
    *,
    card: ModelCard,
    recipe: Recipe,
    seed: int,
    init: Path | None,
) -> None:
    """Writes the checkpoint of step 0, from the model `init` or else from ImageNet weights."""
    pixels = sum(item.image.width * item.image.height for item in images)
    steps = math.ceil(recipe.epochs * pixels / card.detector.training_size**2 / recipe.batch_size)
    run = Run(card=card, recipe=recipe, steps=steps, seed=seed, data_digest=data_digest(images))
    torch.manual_seed(seed)
    detector = Detector(
        config=card.detector, class_count=len(card.classes), pretrained=init is None
    )
    if init is not None:
        copy_weights(load_detector(init), read_card(init).classes, detector, card.classes)
    folder.mkdir(parents=True, exist_ok=True)
    save_checkpoint(folder, run, _trainer(run, detector, images).state())


def finish_run(folder: Path, images: Sequence[LabelledImage], on_step: OnStep) -> Detector:
    """Trains from the checkpoint in `folder`, keeping it up to date, and returns the result."""
    run, trainer = _restore(folder, images)
    if run.data_digest != data_digest(images):
        raise TrainingError(f"the training data has changed since the run in {folder} began")
    if trainer.step < run.steps:
        saved = time.monotonic()
        with _helpers(folder, images, _worker_count(run.recipe)):
            while trainer.step < run.steps:
                loss = trainer.advance()
                if trainer.step == run.steps or time.monotonic() - saved > CHECKPOINT_SECONDS:
                    save_checkpoint(folder, run, trainer.state())
                    saved = time.monotonic()
                on_step(trainer.step, run.steps, loss)
    return trainer.averaged


def _trainer(run: Run, detector: Detector, images: Sequence[LabelledImage]) -> Trainer:
    size, augmentation = run.card.detector.training_size, run.recipe.augmentation
    crops = CropSampler(images, size=size, augmentation=augmentation, seed=run.seed)
    return Trainer(detector=detector, crops=crops, recipe=run.recipe, steps=run.steps)


def _restore(folder: Path, images: Sequence[LabelledImage]) -> tuple[Run, Trainer]:
    run, state = load_checkpoint(folder)
    detector = Detector(config=run.card.detector, class_count=len(run.card.classes))
    trainer = _trainer(run, detector, images)
    trainer.restore(state)
    return run, trainer


def _worker_count(recipe: Recipe) -> int:
    """Small convolutions share a core's work poorly, so processes are much faster than threads."""
    if torch.cuda.is_available():
        return 1
    share = 1 if recipe.frozen_backbone_norms else _MIN_NORM_BATCH
    most = max(1, min(usable_cores(), recipe.batch_size // share))
    return max(count for count in range(1, most + 1) if recipe.batch_size % count == 0)


@contextlib.contextmanager
def _helpers(folder: Path, images: Sequence[LabelledImage], workers: int) -> Iterator[None]:
    """Makes this process the first of `workers` that train in step with each other."""
    if workers == 1:
        yield
        return
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as scratch:
        store = Path(scratch, "store")
        helpers = [
            spawn.Process(target=_help, args=(folder, images, store, rank, workers), daemon=True)
            for rank in range(1, workers)
        ]
        for helper in helpers:
            helper.start()
        try:
            with _process_group(store, 0, workers):
                yield
        finally:
            for helper in helpers:
                helper.kill()
                helper.join()


def _help(
    folder: Path, images: Sequence[LabelledImage], store: Path, rank: int, workers: int
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    run, trainer = _restore(folder, images)
    # The first process finds the same error, and reports it.
    with _process_group(store, rank, workers), contextlib.suppress(SkewboxError):
        while trainer.step < run.steps:
            trainer.advance()


@contextlib.contextmanager
def _process_group(store: Path, rank: int, workers: int) -> Iterator[None]:
    # The first interface is loopback; by default Gloo would listen on a public one.
    os.environ["GLOO_SOCKET_IFNAME"] = socket.if_nameindex()[0][1]
    threads = torch.get_num_threads()
    torch.set_num_threads(max(1, usable_cores() // workers))
    cv2.setNumThreads(1)
    distributed.init_process_group("gloo", store.as_uri(), rank=rank, world_size=workers)
    try:
        yield
    finally:
        distributed.destroy_process_group()
        torch.set_num_threads(threads)
