"""From labelled folders to a servable model: train, export, evaluate, write the card."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from skewbox.export.onnx_export import export_onnx
from skewbox.export.runtimes.onnx_cpu import OnnxCpuRuntime
from skewbox.model.card import CARD_FILE, ModelCard, read_card, write_card
from skewbox.model.config import PRESETS
from skewbox.model.data.dota import LabelFile, class_order, folder_of
from skewbox.model.data.labelled import LabelledImage
from skewbox.model.errors import DataError, TrainingError
from skewbox.model.scoring import best_threshold
from skewbox.model.training.checkpoint import CHECKPOINT_FILE, load_checkpoint
from skewbox.model.training.recipe import RECIPES
from skewbox.model.training.run import OnStep, finish_run, start_run
from skewbox.model.weights import save_weights
from skewbox.service.learning.evaluation import (
    Evaluation,
    check_scorable,
    evaluate,
    folder_name,
)
from skewbox.service.learning.images import ImageFile, MemoryBudget
from skewbox.service.scene.search import OnProgress


@dataclass(frozen=True, kw_only=True)
class NewRun:
    """What a user may choose when a run starts. None takes the default."""

    preset: str | None
    init: Path | None
    epochs: float | None
    batch_size: int | None
    seed: int
    credit: str | None
    licence: str | None
    gsd_range: tuple[float, float] | None


def train(
    output: Path,
    training: Mapping[Path, LabelFile],
    validation: Mapping[Path, LabelFile] | None,
    new_run: NewRun | None,
    *,
    on_step: OnStep,
    on_evaluation: OnProgress,
) -> Evaluation | None:
    """Without `new_run`, resumes the run in `output`."""
    if new_run is None:
        card = load_checkpoint(output)[0].card
    else:
        _check_unused(output)
        card = _new_card(output, training, new_run)
    if validation is not None:
        _check_apart(training, validation)
        check_scorable(validation, card.classes)
    budget = MemoryBudget()
    images = [
        LabelledImage(path.name, ImageFile(path, budget), own.objects(card.classes))
        for path, own in training.items()
    ]
    if new_run is not None:
        chosen = {"epochs": new_run.epochs, "batch_size": new_run.batch_size}
        recipe = RECIPES[card.preset].model_copy(update={k: v for k, v in chosen.items() if v})
        start_run(output, images, card=card, recipe=recipe, seed=new_run.seed, init=new_run.init)

    detector = finish_run(output, images, on_step)
    save_weights(detector, output)
    write_card(card, output)
    export_onnx(detector, output)
    evaluation = None
    if validation is not None:
        evaluation = evaluate(OnnxCpuRuntime(output), validation, on_evaluation)
        threshold = best_threshold(list(evaluation.rankings.values()))
        write_card(
            card.model_copy(update={"accuracy": evaluation.accuracy, "min_score": threshold}),
            output,
        )
    (output / CHECKPOINT_FILE).unlink()
    return evaluation


def _check_unused(output: Path) -> None:
    if (output / CHECKPOINT_FILE).exists():
        raise TrainingError(f"{output} holds an unfinished run; add --resume, or choose another -o")
    if (output / CARD_FILE).exists():
        raise TrainingError(f"{output} already holds a model; choose another -o")


def _check_apart(training: Mapping[Path, LabelFile], validation: Mapping[Path, LabelFile]) -> None:
    if shared := {path.resolve() for path in training} & {path.resolve() for path in validation}:
        raise DataError(f"{min(shared)} is in both the training and the validation data")


def _new_card(output: Path, training: Mapping[Path, LabelFile], run: NewRun) -> ModelCard:
    folder = folder_of(training)
    counts = Counter(
        name
        for own in training.values()
        for name, difficult in zip(own.names, own.difficult, strict=True)
        if not difficult
    )
    if not counts:
        raise DataError(f"{folder} has no object to learn from, other than difficult ones")
    if run.preset is not None and run.preset not in PRESETS:
        raise TrainingError(f"there is no preset {run.preset}; use one of {', '.join(PRESETS)}")
    parent = read_card(run.init) if run.init else None
    preset = run.preset or (parent.preset if parent else "nano")
    credit = run.credit or folder_name(folder)
    classes = class_order(set(counts))
    return ModelCard(
        name=output.resolve().name,
        preset=preset,
        classes=classes,
        detector=parent.detector if parent and parent.preset == preset else PRESETS[preset],
        gsd_range_m=run.gsd_range,
        training_data=f"{credit}, after: {parent.training_data}" if parent else credit,
        training_objects={name: counts[name] for name in classes},
        # Fine-tuned weights stay bound by the terms of those they came from.
        licence=run.licence or (parent.licence if parent else "not stated"),
    )
