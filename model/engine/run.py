"""A training run: its settings, its checkpoint, and the loop that carries it to its last step."""

import contextlib
import hashlib
import pickle
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from tensorboardX import SummaryWriter
from torch import distributed

from skewbox.model.config import Record
from skewbox.model.data.augmentation import CropSampler
from skewbox.model.data.options import DatasetOptions, SetOptions
from skewbox.model.data.samples import FalseAlarms, LabelledImage, TrainingSet
from skewbox.model.engine.parallel import from_leader, is_leader, own_group, rank_and_count
from skewbox.model.engine.recipe import MixedPrecision, Recipe, check_shares, least_batch
from skewbox.model.engine.trainer import Trainer, learning_rate
from skewbox.model.errors import SkewboxError, TrainingError
from skewbox.model.files import replacing
from skewbox.model.host import usable_cores
from skewbox.model.modeling.detector import OrientedRcnn
from skewbox.model.store.card import ModelCard, read_card
from skewbox.model.store.migrations import CHECKPOINT_VERSION, migrate_checkpoint
from skewbox.model.store.weights import copy_weights, load_detector

CURVES_FOLDER = "tensorboard"

CHECKPOINT_FILE = "checkpoint.pt"

CHECKPOINT_SECONDS = 30

# Told the steps done, the steps in all, and the last loss.
OnStep = Callable[[int, int, float], None]


@contextmanager
def open_curves(
    folder: Path, first_step: int | None = None
) -> Iterator[Callable[[int, Mapping[str, float]], None]]:
    """What an interrupted run wrote from `first_step` on is hidden, since it is done again."""
    # A relative path could be read as a URL. The suffix keeps two writers of one second apart.
    logs = folder.absolute() / CURVES_FOLDER
    suffix = f".{len(list(logs.glob('*'))):04}"
    writer = SummaryWriter(str(logs), purge_step=first_step, flush_secs=10, filename_suffix=suffix)

    def record(step: int, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            writer.add_scalar(name, value, step)

    with closing(writer):
        yield record


class TrainingRun(Record):
    """Everything that is fixed when training starts."""

    card: ModelCard
    recipe: Recipe
    steps: int
    seed: int
    data_digest: str
    mixed_precision: MixedPrecision = "auto"
    reading: DatasetOptions
    sets: tuple[SetOptions, ...]
    # The starting model's classes, whose shapes it knows.
    inherited_classes: tuple[str, ...] = ()
    # Each set's false alarms, if any were mined.
    false_alarms: tuple[FalseAlarms, ...] = ()


def data_digest(images: Sequence[LabelledImage]) -> str:
    """Changes when an image is added, removed, renamed or labelled differently."""
    digest = hashlib.sha256()
    for item in images:
        objects = item.objects
        digest.update(item.name.encode(errors="replace"))
        for values in (objects.boxes[:, :4].round(2), objects.labels, objects.difficult):
            digest.update(values.tobytes())
    return digest.hexdigest()


def save_checkpoint(folder: Path, run: TrainingRun, state: dict[str, Any]) -> None:
    content = {"format_version": CHECKPOINT_VERSION, "run": run.model_dump_json(), "state": state}
    with replacing(folder / CHECKPOINT_FILE) as path, path.open("wb") as file:
        torch.save(content, file)


def load_checkpoint(folder: Path) -> tuple[TrainingRun, dict[str, Any]]:
    path = folder / CHECKPOINT_FILE
    if not path.is_file():
        raise TrainingError(f"there is no unfinished run to resume in {folder}")
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
        run, state = migrate_checkpoint(content, path)
        return TrainingRun.model_validate(run), state
    except (pickle.UnpicklingError, RuntimeError, EOFError, KeyError, ValueError):
        raise TrainingError(f"{path} is damaged, so its run cannot be resumed") from None


def start_run(
    folder: Path, sets: Sequence[TrainingSet], run: TrainingRun, init: Path | None
) -> None:
    """Writes the checkpoint of step 0, from the model `init` or else from ImageNet weights."""
    torch.manual_seed(run.seed)
    card = run.card
    detector = OrientedRcnn(
        config=card.network, class_count=len(card.classes), pretrained=init is None
    )
    if init is not None:
        copy_weights(load_detector(init), read_card(init).classes, detector, card.classes)
    folder.mkdir(parents=True, exist_ok=True)
    save_checkpoint(folder, run, _trainer(run, detector, sets).state())


def finish_run(folder: Path, sets: Sequence[TrainingSet], on_step: OnStep) -> OrientedRcnn:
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


def _trainer(run: TrainingRun, detector: OrientedRcnn, sets: Sequence[TrainingSet]) -> Trainer:
    size, augmentation = run.card.network.training_size, run.recipe.augmentation
    crops = CropSampler(sets, size=size, augmentation=augmentation, seed=run.seed)
    return Trainer(
        detector=detector,
        crops=crops,
        recipe=run.recipe,
        steps=run.steps,
        mixed_precision=run.mixed_precision,
    )


def _restore(folder: Path, sets: Sequence[TrainingSet]) -> tuple[TrainingRun, Trainer]:
    run, state = from_leader(partial(load_checkpoint, folder))
    detector = OrientedRcnn(config=run.card.network, class_count=len(run.card.classes))
    trainer = _trainer(run, detector, sets)
    trainer.restore(state)
    return run, trainer


def _process_count(recipe: Recipe) -> int:
    """Chooses how many processes train.

    Small convolutions share a core's work poorly, so processes are much faster than threads.
    """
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
