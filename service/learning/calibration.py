"""Gives a model an int8 trunk, and the scores that let `auto` choose it."""

import random
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from skewbox.export import cpu
from skewbox.export.int8.trunk import export_int8
from skewbox.export.runtimes.onnx_cpu import OnnxCpuRuntime
from skewbox.model.card import ModelCard, read_card, write_card
from skewbox.model.config import Precision
from skewbox.model.data.crops import Augmentation, CropSampler
from skewbox.model.data.reading import Reading
from skewbox.service.learning.datasets import SCORING_SPLITS, TRAINING_SPLITS, Dataset, Split
from skewbox.service.learning.evaluation import check_scorable, predict, score, with_evaluation
from skewbox.service.learning.images import PixelStore, served_size, training_sets
from skewbox.service.scene.search import OnProgress

_TILES, _SIDE = 128, 512
# Mostly on objects, where the network's values are largest.
_CROPS = Augmentation(focus_rate=0.75, colour_rate=0.5, grey_rate=0.1)


def fit_and_score(folder: Path, data: Path, on_progress: OnProgress) -> ModelCard:
    dataset = Dataset(data, Reading())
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
        sets = training_sets(drawn, card, partial(served_size, card=card), store)
        crops = CropSampler(sets, size=_SIDE, augmentation=_CROPS, seed=0)
        export_int8(folder, (crops[index].pixels for index in range(_TILES)))


def record(folder: Path, precision: Precision, split: Split, on_progress: OnProgress) -> None:
    """Scores the model on this processor, if it can run so here, and writes that on its card."""
    runtime = OnnxCpuRuntime(folder, precision)
    if precision != "int8" or cpu.int8_obstacle(runtime.card) is None:
        evaluation = score(runtime, split, predict(runtime, split, on_progress))
        write_card(with_evaluation(runtime.card, evaluation), folder)
