"""`skewbox train`."""

import math
import shlex
from collections import deque
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import mean
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Context, Option

from skewbox.model.config import PRESETS, DualDomain, EuPeaVariant, ProposalCoding
from skewbox.model.host import require
from skewbox.service.cli.shared import (
    DATA_HELP,
    ClassField,
    ClassName,
    messages,
    print_scores,
    progress_bar,
)
from skewbox.service.core.errors import OptionError

if TYPE_CHECKING:
    from skewbox.service.workflows.train import DataSource, NewRun, Trained

_BUNDLED = "bundled"
_PRESETS = "Default: the preset's"
_BESIDE_A_RECIPE = ("output", "recipe", "data_root", "init", "resume", "mixed_precision")


def command(
    context: Context,
    output: Annotated[Path, Option("--output", "-o", help="The model folder to write")],
    data: Annotated[list[Path] | None, Option(help=f"{DATA_HELP}. Repeat it for more sets")] = None,
    weight: Annotated[
        list[float] | None, Option(help="Each set's share of the crops, in order. Default: equal")
    ] = None,
    recipe: Annotated[
        Path | None, Option(help="A YAML file of data sets and options, in place of those here")
    ] = None,
    data_root: Annotated[
        Path | None, Option(help="The folder of the recipe's data sets. Default: the recipe's own")
    ] = None,
    val: Annotated[Path | None, Option(help="Other data to score the finished model on")] = None,
    split: Annotated[str | None, Option(help="The split to train on. Default: train")] = None,
    val_split: Annotated[str | None, Option(help="The split to score on. Default: val")] = None,
    val_share: Annotated[
        float | None,
        Option(min=0, max=0.5, help="The share to hold out. Default: 0.15 if there is no val"),
    ] = None,
    class_field: ClassField = None,
    class_name: ClassName = None,
    preset: Annotated[
        str | None, Option(help=f"{', '.join(PRESETS)}. Default: that of --init, or nano")
    ] = None,
    init: Annotated[
        str | None,
        Option(help=f"A model to start from, or '{_BUNDLED}'. Default: ImageNet weights"),
    ] = None,
    only_data_classes: Annotated[
        bool, Option("--only-data-classes", help="Drop the classes of --init that the data lacks")
    ] = False,
    resume: Annotated[
        bool,
        Option("--resume", help="Continue the run in the output folder, with its own settings"),
    ] = False,
    epochs: Annotated[float | None, Option(min=0.001, help="Default: by the data's size")] = None,
    steps: Annotated[int | None, Option(min=1, help="In place of --epochs")] = None,
    batch_size: Annotated[int | None, Option(min=1, help=_PRESETS)] = None,
    learning_rate: Annotated[float | None, Option(min=1e-9, help=_PRESETS)] = None,
    crop_size: Annotated[int | None, Option(min=64, max=4096, help=_PRESETS)] = None,
    dual_domain: Annotated[DualDomain | None, Option(help=f"AD³I-Net's blocks. {_PRESETS}")] = None,
    eupea: Annotated[EuPeaVariant | None, Option(help=f"EuPea attention. {_PRESETS}")] = None,
    proposals: Annotated[
        ProposalCoding | None, Option(help=f"upright gives Rotated Faster R-CNN. {_PRESETS}")
    ] = None,
    mixed_precision: Annotated[
        Literal["auto", "bf16", "fp16", "off"], Option(help="auto takes what the hardware has")
    ] = "auto",
    seed: Annotated[int, Option(min=0, help="Of the initial weights and every random choice")] = 0,
    credit: Annotated[str | None, Option(help="For the card: where the data came from")] = None,
    licence: Annotated[str | None, Option(help="For the card: the weights' licence")] = None,
    gsd_range: Annotated[
        tuple[float, float] | None,
        Option(help="The finest and coarsest metres a pixel to work at. Default: the data's"),
    ] = None,
) -> None:
    """Train a model on labelled images, and leave it ready to serve.

    It needs the train extra.

    \b
    Examples:
      skewbox train --data my-data --init bundled -o my-model
      skewbox train --data labels.gpkg --class-name ship --init bundled -o ships
      skewbox train --data ports --data desert --weight 3 --weight 1 -o my-model
      skewbox train --data my-data -o my-model --resume
    """
    if gsd_range is not None and not 0 < gsd_range[0] <= gsd_range[1]:
        raise OptionError("--gsd-range needs two positive numbers, the smaller first")
    if epochs and steps:
        raise OptionError("give --epochs or --steps, not both")
    if crop_size and crop_size % 32:
        raise OptionError("--crop-size must be a multiple of 32")
    if not (data or recipe):
        raise OptionError("give --data, or a --recipe")
    if weight and (len(weight) != len(data or ()) or not all(0 < own < math.inf for own in weight)):
        raise OptionError("give one --weight above 0 for each --data, in the same order")
    defaults = {parameter.name: parameter.default for parameter in context.command.params}
    for name, value in context.params.items() if recipe else ():
        if name not in _BESIDE_A_RECIPE and value not in (defaults[name], ()):
            raise OptionError(f"--{name.replace('_', '-')} cannot be given with --recipe")
    require("train")

    from skewbox.model.data.options import DatasetOptions, SetOptions
    from skewbox.model.engine.parallel import torchrun_group
    from skewbox.model.engine.recipe import ScheduleOptions
    from skewbox.model.store.hub import find_model
    from skewbox.service.io.gdal import limit_block_cache
    from skewbox.service.workflows.cards import ModelOptions
    from skewbox.service.workflows.train import DataSource, NewRun

    limit_block_cache()
    changes = {
        "training_size": crop_size,
        "dual_domain": dual_domain,
        "eupea": eupea,
        "proposal_coding": proposals,
    }
    # A recipe that was stopped before its first checkpoint starts again.
    needs_init = init and (recipe or not resume)
    start = find_model(None if init == _BUNDLED else init) if needs_init else None
    new_run = NewRun(
        model=ModelOptions(
            preset=preset,
            init=start,
            changes={name: value for name, value in changes.items() if value is not None},
            credit=credit,
            licence=licence,
            gsd_range=gsd_range,
            only_data_classes=only_data_classes,
        ),
        schedule=ScheduleOptions(
            epochs=epochs, steps=steps, batch_size=batch_size, learning_rate=learning_rate
        ),
        reading=DatasetOptions(
            split=split,
            val_split=val_split,
            val_share=val_share,
            class_field=class_field,
            class_name=class_name,
        ),
        seed=seed,
        mixed_precision=mixed_precision,
    )
    if recipe is not None:
        _follow_recipe(recipe, data_root or recipe.parent, output, new_run, resume)
        return
    options = [SetOptions(weight=own) for own in weight or ()] or [SetOptions()] * len(data or ())
    sources = [DataSource(*pair) for pair in zip(data or (), options, strict=True)]
    with torchrun_group():
        trained = _train(output, sources, val, None if resume else new_run)
    if trained is not None:
        _finish(output, trained)


def _follow_recipe(path: Path, root: Path, output: Path, given: "NewRun", resume: bool) -> None:
    """Each stage starts from the model of the last, which stays in a folder beside `output`."""
    from skewbox.model.engine.parallel import rank_and_count, torchrun_group
    from skewbox.model.engine.run import CHECKPOINT_FILE
    from skewbox.model.store.card import CARD_FILE
    from skewbox.service.workflows.train import read_stages

    stages, init, trained = read_stages(path), given.model.init, None
    with torchrun_group():
        if len(stages) > 1 and rank_and_count()[1] > 1:
            raise OptionError("torchrun needs a recipe of one stage; run each with --init")
        for number, stage in enumerate(stages, start=1):
            is_last = number == len(stages)
            folder = output if is_last else Path(f"{output.absolute()}.stage-{number}")
            is_begun = resume and (len(stages) == 1 or (folder / CHECKPOINT_FILE).exists())
            if is_begun or is_last or not (resume and (folder / CARD_FILE).exists()):
                new = replace(stage.new_run(init), mixed_precision=given.mixed_precision)
                trained = _train(folder, stage.sources(root), None, None if is_begun else new)
                if trained is not None and not is_last:
                    _finish(folder, trained)
            init = folder
    if trained is not None:
        _finish(output, trained)


def _train(
    output: Path, data: "list[DataSource]", val: Path | None, new: "NewRun | None"
) -> "Trained | None":
    """Trains with a progress bar. It returns None in all but the process that writes the model."""
    from skewbox.model.engine.parallel import is_leader
    from skewbox.service.workflows.train import train

    losses: deque[float] = deque(maxlen=100)
    messages.quiet = not is_leader()
    with progress_bar() as show:

        def on_step(done: int, total: int, loss: float) -> None:
            losses.append(loss)
            show(f"Training, loss {mean(losses):.3f}", done, total)

        trained = train(output, data, val, new, messages.print, on_step)
    return trained if is_leader() else None


def _finish(output: Path, trained: "Trained") -> None:
    from skewbox.service.workflows.train import PICTURE_FILE, finish

    with progress_bar() as show:
        show("Exporting", 0, 1)
        report = finish(output, trained, partial(show, "Scoring"))
    for evaluation in report.evaluations:
        messages.print(f"On {evaluation.scores.data}:")
        print_scores(evaluation)
    for name, count in report.false_alarms.items():
        messages.print(f"On {name}, which has no objects, it reports {count:,}.")
    if not report.evaluations:
        messages.print(
            "With no validation data, the card has no accuracy and default score thresholds."
        )
    else:
        if report.unvalidated:
            messages.print(
                "Not validated, for want of validation objects, so their thresholds were not "
                f"chosen anew: {', '.join(report.unvalidated)}"
            )
        messages.print(f"See what it finds in {output / PICTURE_FILE}")
    messages.print(f"Licence: {trained.card.licence}")
    messages.print(f"Serve it with: skewbox serve --model {shlex.quote(str(output))}")
