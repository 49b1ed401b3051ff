"""From labelled images to a servable model: train, export, evaluate, write the card."""

import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from skewbox.export.onnx_export import export_onnx
from skewbox.export.runtimes.onnx_cpu import OnnxCpuRuntime
from skewbox.model.card import CARD_FILE, ModelCard, read_card, write_card
from skewbox.model.data.labelled import TrainingSet
from skewbox.model.data.labels import Size, match_classes
from skewbox.model.data.layout import UNSPLIT
from skewbox.model.data.reading import Reading, SetOptions
from skewbox.model.errors import DataError, TrainingError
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
from skewbox.service.learning.datasets import (
    SCORING_SPLITS,
    TRAINING_SPLITS,
    Dataset,
    Sample,
    Split,
    class_counts,
)
from skewbox.service.learning.evaluation import (
    Evaluation,
    check_scorable,
    count_reported,
    predict,
    score,
    with_evaluation,
)
from skewbox.service.learning.holdout import DEFAULT_SHARE, HELD_OUT, hold_out, shared_ground
from skewbox.service.learning.images import PixelStore, served_size, training_sets
from skewbox.service.learning.mining import mine_false_alarms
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


class DataSource(NamedTuple):
    path: Path
    # Its fields that were set replace those of the set's own `skewbox.yaml`.
    options: SetOptions = SetOptions()


@dataclass(frozen=True)
class Trained:
    card: ModelCard
    detector: Detector
    training: list[Split]
    validation: list[Split]


def train(
    output: Path,
    data: Sequence[DataSource],
    val: Path | None,
    new: NewRun | None,
    tell: Tell,
    on_step: OnStep,
) -> Trained:
    """Without `new`, resumes the run in `output`. Every process of a group calls this."""
    if new is None:
        run = from_leader(lambda: load_checkpoint(output)[0])
        if len(data) != len(run.sets or [None]):
            raise TrainingError(f"the run in {output} began with other --data; give the same")
        stored = run.sets or [SetOptions(classes="all")]
        data = [DataSource(source.path, own) for source, own in zip(data, stored, strict=True)]
        training, validation = _read(data, val, run.reading, run.seed, tell)
        card, inherited, alarms = run.card, run.inherited_classes, run.false_alarms
    else:
        from_leader(lambda: _check_unused(output))
        training, validation = _read(data, val, new.reading, new.seed, tell)
        card = new_card(output.resolve().name, training, new.model)
        _check_class_names(training, card)
        inherited, alarms = (), ()
        if init := new.model.init:
            inherited = read_card(init).classes
            alarms = from_leader(lambda: mine_false_alarms(init, training))
    for split in validation:
        if split.counts():
            check_scorable(split, card.classes)
        # An image that is too coarse is better refused now than after training.
        for sample in split:
            served_size(sample, card)

    def size_of(sample: Sample) -> Size:
        is_stored = new is None and (run.reading is None or (not run.sets and sample.stated_gsd))
        return sample.frame.size if is_stored else served_size(sample, card)

    store = PixelStore(output / _PIXELS_FOLDER)
    sets = training_sets(training, card, size_of, store, inherited, alarms)
    digest = data_digest([image for own in sets for image in own.images])
    if new is not None:
        run = _plan_run(card, training, sets, new, digest).model_copy(
            update={"false_alarms": alarms}
        )
        from_leader(lambda: start_run(output, sets, run, new.model.init))
    elif run.data_digest != digest:
        raise TrainingError(f"the training data has changed since the run in {output} began")
    if run.kept_classes:
        tell(f"Kept from the starting model: {', '.join(run.kept_classes)}")
    side, recipe = card.detector.training_size, run.recipe
    tell(f"{card.preset}: {run.steps:,} steps of {recipe.batch_size} crops of {side}² pixels")
    detector = finish_run(output, sets, on_step)
    if is_leader():
        shutil.rmtree(store.folder, ignore_errors=True)
    return Trained(card, detector, training, validation)


@dataclass(frozen=True)
class Report:
    """How a finished model did on the validation splits."""

    evaluations: list[Evaluation]
    # The objects that it reports by default in each split of pure background.
    false_alarms: dict[str, int]
    # The classes that have no validation object.
    unvalidated: list[str]


def finish(output: Path, trained: Trained, on_scoring: OnProgress) -> Report:
    """Leaves `output` ready to serve. The first split with objects is the card's main one."""
    card, false_alarms = trained.card, {}
    save_weights(trained.detector, output)
    write_card(card, output)
    export_onnx(trained.detector, output)
    runtime = OnnxCpuRuntime(output)
    results = [(split, predict(runtime, split, on_scoring)) for split in trained.validation]
    scored = [(split, found) for split, found in results if split.counts()]
    evaluations = [score(runtime, *result) for result in scored]
    if evaluations:
        (validation, found), evaluation = scored[0], evaluations[0]
        card = with_evaluation(card, *evaluations)
        write_card(card, output)
        calibrate(output, trained.training)
        record(output, "int8", validation, on_scoring)
        draw_predictions(validation, found, card, output / PICTURE_FILE)
        draw_curves(evaluation.rankings, output / CURVES_FILE)
        steps, scores = load_checkpoint(output)[0].steps, evaluation.scores
        with open_curves(output) as plot:
            plot(steps, {"validation/mAP50": scores.map50, "validation/mAP50-95": scores.map50_95})
    for split, found in results:
        if not split.counts():
            false_alarms[split.name] = count_reported(card, split, found)
    validated = {name for evaluation in evaluations for name in evaluation.rankings}
    (output / CHECKPOINT_FILE).unlink()
    return Report(evaluations, false_alarms, [n for n in card.classes if n not in validated])


def _check_class_names(training: Sequence[Split], card: ModelCard) -> None:
    """A misspelt class would silently be left unlabelled."""
    for split in training:
        options, written = split.options, {n for sample in split for n in sample.labels.names}
        stated = () if options.classes == "all" else options.classes or ()
        names = {*stated, *options.round_classes, *options.reference_lengths_m} - written
        if unknown := names - match_classes(names, card.classes).keys():
            raise DataError(
                f"the options of {split.name} name the class {min(unknown)!r}, which is in no "
                f"label and not in a starting model; the classes are {', '.join(card.classes)}"
            )


def _check_unused(output: Path) -> None:
    if (output / CHECKPOINT_FILE).exists():
        raise TrainingError(f"{output} holds an unfinished run; add --resume, or choose another -o")
    if (output / CARD_FILE).exists():
        raise TrainingError(f"{output} already holds a model; choose another -o")


def _read(
    data: Sequence[DataSource], val: Path | None, chosen: Reading | None, seed: int, tell: Tell
) -> tuple[list[Split], list[Split]]:
    """The training splits, whose options give the same images again, and the validation splits."""
    reading = chosen or Reading(val_share=0)
    training, validation, lines = [], [], []
    if val is not None:
        dataset = Dataset(val, reading)
        validation.append(dataset.read(dataset.find_split(reading.val_split, SCORING_SPLITS)))
        lines += describe_dataset(dataset)
    for path, changes in data:
        dataset = Dataset(path, reading, changes)
        name = dataset.find_split(reading.split, TRAINING_SPLITS)
        split = dataset.read(name, as_written=chosen is None)
        has_own = bool(reading.val_split) or (
            name in ("train", UNSPLIT) and dataset.has_labels("val")
        )
        has_other = has_own or val is not None
        shares = split.options.val_share, reading.val_share, 0 if has_other else DEFAULT_SHARE
        share = next(share for share in shares if share is not None)
        split = replace(split, options=split.options.model_copy(update={"val_share": share}))
        split, held = hold_out(split, share, seed)
        training.append(split)
        if has_own and val is None:
            own = dataset.read(dataset.find_split(reading.val_split, SCORING_SPLITS))
            # A class that is labelled in training may have no object in a small validation split.
            validation.append(replace(own, options=split.options))
        elif held is not None and val is None:
            validation.append(held)
        lines += describe_dataset(dataset) + describe_split("Training", split)
    everything = Split("", [sample for split in training for sample in split])
    for split in validation:
        lines += describe_split("Validation", split)
        is_held_out = split.name.endswith(HELD_OUT)
        if not is_held_out and (shared := shared_ground(everything, split)):
            lines.append(
                f"{len(shared):,} validation images, such as {shared[0].path}, overlap training "
                "images on the ground, which flatters the scores."
            )
    tell("\n".join(lines))
    return training, validation


def _plan_run(
    card: ModelCard, training: list[Split], sets: list[TrainingSet], new: NewRun, digest: str
) -> Run:
    pixels = sum(item.image.width * item.image.height for own in sets for item in own.images)
    shown = match_classes(card.classes, list(class_counts(training)))
    kept = tuple(name for name in card.classes if name not in shown)
    recipe, steps = plan(
        RECIPES[card.preset],
        new.schedule,
        crops_an_epoch=pixels / card.detector.training_size**2,
        fine_tuning=new.model.init is not None,
        keeping=bool(kept),
        processes=rank_and_count()[1],
    )
    parent = read_card(new.model.init) if new.model.init else None
    return Run(
        card=card,
        recipe=recipe,
        steps=steps,
        seed=new.seed,
        data_digest=digest,
        mixed_precision=new.mixed_precision,
        reading=new.reading,
        sets=tuple(split.options for split in training),
        inherited_classes=parent.classes if parent else (),
        kept_classes=kept,
        teacher=parent.detector if parent and kept else None,
    )
