"""From labelled images or a recipe file to a servable model: train, export, evaluate."""

import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

from pydantic import Field, model_validator

from skewbox.export.onnx.export import export_onnx
from skewbox.export.runtimes.onnx import OnnxCpuRuntime
from skewbox.model.config import DetectorConfig, Record
from skewbox.model.data.options import DatasetOptions, Positive, Range, SetOptions
from skewbox.model.data.samples import TrainingSet, match_classes
from skewbox.model.engine.parallel import from_leader, is_leader, rank_and_count
from skewbox.model.engine.recipe import RECIPES, MixedPrecision, ScheduleOptions, plan
from skewbox.model.engine.run import (
    CHECKPOINT_FILE,
    OnStep,
    TrainingRun,
    data_digest,
    finish_run,
    load_checkpoint,
    open_curves,
    start_run,
)
from skewbox.model.errors import DataError, TrainingError
from skewbox.model.modeling.detector import OrientedRcnn
from skewbox.model.store.card import CARD_FILE, ModelCard, read_card, write_card
from skewbox.model.store.weights import save_weights
from skewbox.service.core.parsing import validated
from skewbox.service.datasets.dataset import (
    SCORING_SPLITS,
    TRAINING_SPLITS,
    Dataset,
    Split,
)
from skewbox.service.datasets.images import PixelStore, served_size, training_sets
from skewbox.service.datasets.labels import read_yaml
from skewbox.service.datasets.layout import UNSPLIT
from skewbox.service.datasets.splits import (
    DEFAULT_SHARE,
    HELD_OUT,
    describe_dataset,
    describe_split,
    hold_out,
    shared_ground,
)
from skewbox.service.workflows.calibrate import calibrate, record
from skewbox.service.workflows.cards import ModelOptions, new_card
from skewbox.service.workflows.evaluate import (
    Evaluation,
    OnProgress,
    check_scorable,
    count_reported,
    mine_false_alarms,
    predict,
    score,
    with_evaluation,
)
from skewbox.service.workflows.reports import draw_curves, draw_predictions

PICTURE_FILE, CURVES_FILE = "predictions.jpg", "precision-recall.svg"
_PIXELS_FOLDER = ".pixels"

# Told each line that the user should read before training starts.
Tell = Callable[[str], None]


@dataclass(frozen=True, kw_only=True)
class NewRun:
    model: ModelOptions
    schedule: ScheduleOptions
    reading: DatasetOptions
    seed: int = 0
    mixed_precision: MixedPrecision = "auto"


class DataSource(NamedTuple):
    path: Path
    # Its fields that were set replace those of the set's own `skewbox.yaml`.
    options: SetOptions = SetOptions()


@dataclass(frozen=True)
class Trained:
    card: ModelCard
    detector: OrientedRcnn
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
    """Trains, or without `new` resumes the run in `output`. Every process of a group calls it."""
    if new is None:
        run = from_leader(lambda: load_checkpoint(output)[0])
        if len(data) != len(run.sets):
            raise TrainingError(f"the run in {output} began with other --data; give the same")
        data = [DataSource(source.path, own) for source, own in zip(data, run.sets, strict=True)]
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

    store = PixelStore(output / _PIXELS_FOLDER)
    sets = training_sets(training, card, store, inherited, alarms)
    digest = data_digest([image for own in sets for image in own.images])
    if new is not None:
        run = _plan_run(card, training, sets, new, digest).model_copy(
            update={"false_alarms": alarms}
        )
        from_leader(lambda: start_run(output, sets, run, new.model.init))
    elif run.data_digest != digest:
        raise TrainingError(f"the training data has changed since the run in {output} began")
    if kept := [name for name in card.classes if name not in card.trained_classes]:
        tell(f"Kept as they are in the starting model: {', '.join(kept)}")
    side, recipe = card.network.training_size, run.recipe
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
    """Refuses a misspelt class, which would silently be left unlabelled."""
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
    data: Sequence[DataSource],
    val: Path | None,
    reading: DatasetOptions,
    seed: int,
    tell: Tell,
) -> tuple[list[Split], list[Split]]:
    """The training splits, whose options give the same images again, and the validation splits."""
    training, validation, lines = [], [], []
    if val is not None:
        dataset = Dataset(val, reading)
        validation.append(dataset.read(dataset.find_split(reading.val_split, SCORING_SPLITS)))
        lines += describe_dataset(dataset)
    for path, changes in data:
        dataset = Dataset(path, reading, changes)
        name = dataset.find_split(reading.split, TRAINING_SPLITS)
        split = dataset.read(name)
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
        if held is not None:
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
) -> TrainingRun:
    pixels = sum(item.image.width * item.image.height for own in sets for item in own.images)
    recipe, steps = plan(
        RECIPES[card.preset],
        new.schedule,
        crops_an_epoch=pixels / card.network.training_size**2,
        fine_tuning=new.model.init is not None,
        processes=rank_and_count()[1],
    )
    parent = read_card(new.model.init) if new.model.init else None
    return TrainingRun(
        card=card,
        recipe=recipe,
        steps=steps,
        seed=new.seed,
        data_digest=digest,
        mixed_precision=new.mixed_precision,
        reading=new.reading,
        sets=tuple(split.options for split in training),
        inherited_classes=parent.classes if parent else (),
    )


class Stage(Record):
    """One run. A field means what the option of `skewbox train` with its name does."""

    # Each set's options, by its path.
    data: dict[str, SetOptions] = Field(min_length=1)
    preset: str | None = None
    # Fields of `DetectorConfig`.
    detector: dict[str, Any] = Field(default_factory=dict)
    only_data_classes: bool = False
    epochs: Positive | None = None
    steps: int | None = Field(None, ge=1)
    batch_size: int | None = Field(None, ge=1)
    learning_rate: Positive | None = None
    seed: int = Field(0, ge=0)
    credit: str | None = None
    licence: str | None = None
    gsd_range: Range | None = None

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.epochs and self.steps:
            raise ValueError("give epochs or steps, not both")
        DetectorConfig.model_validate(self.detector)
        return self

    def sources(self, root: Path) -> list[DataSource]:
        return [DataSource(root / path, options) for path, options in self.data.items()]

    def new_run(self, init: Path | None) -> NewRun:
        model = self.model_dump(include={"preset", "only_data_classes", "credit", "licence"})
        schedule = self.model_dump(include={"epochs", "steps", "batch_size", "learning_rate"})
        return NewRun(
            model=ModelOptions(init=init, changes=self.detector, gsd_range=self.gsd_range, **model),
            schedule=ScheduleOptions(**schedule),
            reading=DatasetOptions(),
            seed=self.seed,
        )


def read_stages(path: Path) -> list[Stage]:
    """Each entry of `stages` changes the file's other fields. It may name just part of a set."""
    if not path.is_file():
        raise DataError(f"{path} is not a file; --recipe needs a YAML file")
    shared = read_yaml(path)
    stages = shared.pop("stages", [{}]) if isinstance(shared, dict) else None
    if not (stages and isinstance(stages, list) and all(isinstance(s, dict) for s in stages)):
        raise DataError(f"{path} should hold options by name, and any stages as a list of them")
    return [validated(Stage, _overlaid(shared, stage), path) for stage in stages]


def _overlaid(base: Any, changes: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(changes, dict)):
        return changes
    return base | {name: _overlaid(base.get(name), value) for name, value in changes.items()}
