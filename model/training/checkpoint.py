"""A run's settings and state, kept in its model folder until the model is finished."""

import hashlib
import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import torch

from skewbox.model.card import ModelCard
from skewbox.model.config import DetectorConfig, Record
from skewbox.model.data.labelled import FalseAlarms, LabelledImage
from skewbox.model.data.reading import Reading, SetOptions
from skewbox.model.errors import TrainingError
from skewbox.model.files import replacing
from skewbox.model.training.recipe import Recipe

CHECKPOINT_FILE = "checkpoint.pt"
CHECKPOINT_VERSION = 5

MixedPrecision = Literal["auto", "bf16", "fp16", "off"]


class Run(Record):
    """Everything that is fixed when training starts."""

    card: ModelCard
    recipe: Recipe
    steps: int
    seed: int
    data_digest: str
    mixed_precision: MixedPrecision = "auto"
    # None is version 1, which trained on every image and label just as they were stored.
    reading: Reading | None = None
    # None is up to version 4: one set that labels every class, with its `gsd:` lines unread.
    sets: tuple[SetOptions, ...] | None = None
    # The starting model's classes,
    inherited_classes: tuple[str, ...] = ()
    # those of them that no set has an object of, and the network that teaches them.
    kept_classes: tuple[str, ...] = ()
    teacher: DetectorConfig | None = None
    # For each set, if any was mined.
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


def save_checkpoint(folder: Path, run: Run, state: dict[str, Any]) -> None:
    content = {"format_version": CHECKPOINT_VERSION, "run": run.model_dump_json(), "state": state}
    with replacing(folder / CHECKPOINT_FILE) as path, path.open("wb") as file:
        torch.save(content, file)


def load_checkpoint(folder: Path) -> tuple[Run, dict[str, Any]]:
    path = folder / CHECKPOINT_FILE
    if not path.is_file():
        raise TrainingError(f"there is no unfinished run to resume in {folder}")
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
        if content["format_version"] > CHECKPOINT_VERSION:
            raise TrainingError(f"{path} is from a newer release; upgrade skewbox")
        return Run.model_validate_json(content["run"]), content["state"]
    except (pickle.UnpicklingError, RuntimeError, EOFError, KeyError, ValueError):
        raise TrainingError(f"{path} is damaged, so its run cannot be resumed") from None
