"""From labelled images to a servable model: train, export, evaluate, write the card."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from skewbox.export.onnx_export import export_onnx
from skewbox.export.runtimes.onnx_cpu import OnnxCpuRuntime
from skewbox.model.card import CARD_FILE, ModelCard, write_card
from skewbox.model.data.labelled import LabelledImage
from skewbox.model.data.layout import UNSPLIT
from skewbox.model.data.reading import Reading
from skewbox.model.errors import TrainingError
from skewbox.model.network.detector import Detector
from skewbox.model.training.checkpoint import (
    CHECKPOINT_FILE,
    MixedPrecision,
    Run,
    data_digest,
    load_checkpoint,
)
from skewbox.model.training.curves import open_curves
from skewbox.model.training.processes import from_leader, is_leader, rank_and_count
from skewbox.model.training.recipe import RECIPES
from skewbox.model.training.run import OnStep, finish_run, start_run
from skewbox.model.training.schedule import Choices, plan
from skewbox.model.weights import save_weights
from skewbox.service.learning.calibration import calibrate, record
from skewbox.service.learning.cards import ModelChoices, new_card
from skewbox.service.learning.charts import draw_curves
from skewbox.service.learning.datasets import SCORING_SPLITS, TRAINING_SPLITS, Dataset, Split
from skewbox.service.learning.evaluation import (
    Evaluation,
    check_scorable,
    predict,
    score,
    with_evaluation,
)
from skewbox.service.learning.holdout import DEFAULT_SHARE, hold_out, shared_ground
from skewbox.service.learning.images import PixelStore, served_size, training_images
from skewbox.service.learning.pictures import draw_predictions
from skewbox.service.learning.summary import describe_dataset, describe_split
from skewbox.service.scene.search import OnProgress

PICTURE_FILE, CURVES_FILE = "predictions.jpg", "precision-recall.svg"
_PIXELS_FOLDER = ".pixels"

# Told each line that the user should read before training starts.
Tell = Callable[[str], None]


@dataclass(frozen=True, kw_only=True)
class NewRun:
    model: ModelChoices
    schedule: Choices
    reading: Reading
    seed: int = 0
    mixed_precision: MixedPrecision = "auto"


@dataclass(frozen=True)
class Trained:
    card: ModelCard
    detector: Detector
    training: Split
    validation: Split | None


def train(
    output: Path, data: Path, val: Path | None, new: NewRun | None, tell: Tell, on_step: OnStep
) -> Trained:
    """Without `new`, resumes the run in `output`. Every process of a group calls this."""
    if new is None:
        run = from_leader(lambda: load_checkpoint(output)[0])
        training, validation, _ = _read(data, val, run.reading, run.seed, tell)
        card, as_stored = run.card, run.reading is None
    else:
        from_leader(lambda: _check_unused(output))
        training, validation, reading = _read(data, val, new.reading, new.seed, tell)
        card, as_stored = new_card(output.resolve().name, training, new.model), False
    if validation is not None:
        check_scorable(validation, card.classes)
        # An image that is too coarse is better refused now than after training.
        for sample in validation:
            served_size(sample, card)
    store = PixelStore(output / _PIXELS_FOLDER)
    images = [
        image
        for sample in training
        for image in training_images(
            sample,
            sample.frame.size if as_stored else served_size(sample, card),
            card.classes,
            store,
        )
    ]
    if new is not None:
        run = _plan_run(card, images, new, reading)
        from_leader(lambda: start_run(output, images, run, new.model.init))
    side, recipe = card.detector.training_size, run.recipe
    tell(f"{card.preset}: {run.steps:,} steps of {recipe.batch_size} crops of {side}² pixels")
    detector = finish_run(output, images, on_step)
    if is_leader():
        shutil.rmtree(store.folder, ignore_errors=True)
    return Trained(card, detector, training, validation)


def finish(output: Path, trained: Trained, on_scoring: OnProgress) -> Evaluation | None:
    """Leaves `output` ready to serve."""
    card, validation, evaluation = trained.card, trained.validation, None
    save_weights(trained.detector, output)
    write_card(card, output)
    export_onnx(trained.detector, output)
    if validation is not None:
        runtime = OnnxCpuRuntime(output)
        found = predict(runtime, validation, on_scoring)
        evaluation = score(runtime, validation, found)
        card = with_evaluation(card, evaluation)
        write_card(card, output)
        calibrate(output, trained.training)
        record(output, "int8", validation, on_scoring)
        draw_predictions(validation, found, card, output / PICTURE_FILE)
        draw_curves(evaluation.rankings, output / CURVES_FILE)
        steps, scores = load_checkpoint(output)[0].steps, evaluation.scores
        with open_curves(output) as plot:
            plot(steps, {"validation/mAP50": scores.map50, "validation/mAP50-95": scores.map50_95})
    (output / CHECKPOINT_FILE).unlink()
    return evaluation


def _check_unused(output: Path) -> None:
    if (output / CHECKPOINT_FILE).exists():
        raise TrainingError(f"{output} holds an unfinished run; add --resume, or choose another -o")
    if (output / CARD_FILE).exists():
        raise TrainingError(f"{output} already holds a model; choose another -o")


def _read(
    data: Path, val: Path | None, chosen: Reading | None, seed: int, tell: Tell
) -> tuple[Split, Split | None, Reading]:
    """Also returns the choices that give the same training data again, whatever `val` is then."""
    reading = chosen or Reading(val_share=0)
    dataset = Dataset(data, reading)
    split = dataset.find_split(reading.split, TRAINING_SPLITS)
    training, validation = dataset.read(split, as_written=chosen is None), None
    lines = describe_dataset(dataset)
    if val is not None:
        dataset = Dataset(val, reading)
        lines += describe_dataset(dataset)
    has_own = split in ("train", UNSPLIT) and dataset.has_labels("val")
    if val is not None or reading.val_split or has_own:
        validation = dataset.read(dataset.find_split(reading.val_split, SCORING_SPLITS))
        if shared := shared_ground(training, validation):
            lines.append(
                f"{len(shared):,} validation images, such as {shared[0].path}, overlap training "
                "images on the ground, which flatters the scores."
            )
    share = reading.val_share
    if share is None:
        share = 0 if validation else DEFAULT_SHARE
    training, held = hold_out(training, share, seed)
    validation = validation or held
    lines += describe_split("Training", training)
    lines += describe_split("Validation", validation) if validation else []
    tell("\n".join(lines))
    return training, validation, reading.model_copy(update={"val_share": share})


def _plan_run(card: ModelCard, images: list[LabelledImage], new: NewRun, reading: Reading) -> Run:
    pixels = sum(item.image.width * item.image.height for item in images)
    recipe, steps = plan(
        RECIPES[card.preset],
        new.schedule,
        crops_an_epoch=pixels / card.detector.training_size**2,
        fine_tuning=new.model.init is not None,
        processes=rank_and_count()[1],
    )
    return Run(
        card=card,
        recipe=recipe,
        steps=steps,
        seed=new.seed,
        data_digest=data_digest(images),
        mixed_precision=new.mixed_precision,
        reading=reading,
    )
