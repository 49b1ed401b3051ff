"""Gives a model an int8 trunk, and the scores that let `auto` choose it."""

import random
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from skewbox.export import hardware
from skewbox.export.onnx.quantization import export_int8
from skewbox.export.runtimes.onnx import OnnxCpuRuntime
from skewbox.model.config import Precision
from skewbox.model.data.augmentation import Augmentation, CropSampler
from skewbox.model.data.options import DatasetOptions
from skewbox.model.store.card import ModelCard, read_card, write_card
from skewbox.service.datasets.dataset import SCORING_SPLITS, TRAINING_SPLITS, Dataset, Split
from skewbox.service.datasets.images import PixelStore, training_sets
from skewbox.service.workflows.evaluate import (
    OnProgress,
    check_scorable,
    predict,
    score,
    with_evaluation,
)

_TILES, _SIDE = 128, 512
# Mostly on objects, where the network's values are largest.
_CROPS = Augmentation(focus_rate=0.75, colour_rate=0.5, grey_rate=0.1)


def fit_and_score(folder: Path, data: Path, on_progress: OnProgress) -> ModelCard:
    dataset = Dataset(data, DatasetOptions())
    scored = dataset.read(dataset.find_split(None, SCORING_SPLITS))
    check_scorable(scored, read_card(folder).classes)
    calibrate(folder, [dataset.read(dataset.find_split(None, TRAINING_SPLITS + SCORING_SPLITS))])
    record(folder, "fp32", scored, on_progress)
    record(folder, "int8", scored, on_progress)
    return read_card(folder)


def calibrate(folder: Path, splits: Sequence[Split]) -> None:
    card, rng = read_card(folder), random.Random(0)
    drawn = [replace(s, samples=rng.sample(s.samples, min(_TILES, len(s.samples)))) for s in splits]
    with tempfile.TemporaryDirectory() as scratch:
        store = PixelStore(Path(scratch), free_bytes=3 << 30)
        sets = training_sets(drawn, card, store)
        crops = CropSampler(sets, size=_SIDE, augmentation=_CROPS, seed=0)
        export_int8(folder, (crops[index].pixels for index in range(_TILES)))


def record(folder: Path, precision: Precision, split: Split, on_progress: OnProgress) -> None:
    """Scores the model on this processor, if it can run so here, and writes that on its card."""
    runtime = OnnxCpuRuntime(folder, precision)
    if precision != "int8" or hardware.int8_blocked_reason(runtime.card) is None:
        evaluation = score(runtime, split, predict(runtime, split, on_progress))
        write_card(with_evaluation(runtime.card, evaluation), folder)
