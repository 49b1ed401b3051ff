"""`skewbox train`."""

import shlex
from collections import deque
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Annotated, Literal

from typer import Option

from skewbox.model.config import PRESETS, DualDomain, EuPeaVariant, ProposalCoding
from skewbox.model.extras import require
from skewbox.service.cli.labels import ClassField, ClassName, Data, print_scores
from skewbox.service.cli.shared import messages, progress_bar
from skewbox.service.scene.errors import OptionError

_BUNDLED = "bundled"
_PRESETS = "Default: the preset's"


def command(
    data: Data,
    output: Annotated[Path, Option("--output", "-o", help="The model folder to write")],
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
      skewbox train --data my-data -o my-model --resume
    """
    if gsd_range is not None and not 0 < gsd_range[0] <= gsd_range[1]:
        raise OptionError("--gsd-range needs two positive numbers, the smaller first")
    if epochs and steps:
        raise OptionError("give --epochs or --steps, not both")
    if crop_size and crop_size % 32:
        raise OptionError("--crop-size must be a multiple of 32")
    require("train")

    from skewbox.model.data.reading import Reading
    from skewbox.model.hub import find_model
    from skewbox.model.training.processes import is_leader, torchrun_group
    from skewbox.model.training.schedule import Choices
    from skewbox.service.learning.cards import ModelChoices
    from skewbox.service.learning.training import PICTURE_FILE, NewRun, finish, train

    changes = {
        "training_size": crop_size,
        "dual_domain": dual_domain,
        "eupea": eupea,
        "proposal_coding": proposals,
    }
    new_run = NewRun(
        model=ModelChoices(
            preset=preset,
            init=find_model(None if init == _BUNDLED else init) if init and not resume else None,
            changes={name: value for name, value in changes.items() if value is not None},
            credit=credit,
            licence=licence,
            gsd_range=gsd_range,
        ),
        schedule=Choices(
            epochs=epochs, steps=steps, batch_size=batch_size, learning_rate=learning_rate
        ),
        reading=Reading(
            split=split,
            val_split=val_split,
            val_share=val_share,
            class_field=class_field,
            class_name=class_name,
        ),
        seed=seed,
        mixed_precision=mixed_precision,
    )
    losses: deque[float] = deque(maxlen=100)
    with torchrun_group():
        messages.quiet = is_follower = not is_leader()
        with progress_bar() as show:

            def on_step(done: int, total: int, loss: float) -> None:
                losses.append(loss)
                show(f"Training, loss {mean(losses):.3f}", done, total)

            trained = train(output, data, val, None if resume else new_run, messages.print, on_step)
    if is_follower:
        return
    with progress_bar() as show:
        show("Exporting", 0, 1)
        evaluation = finish(output, trained, partial(show, "Scoring"))
    if evaluation is None:
        messages.print(
            "With no validation data, the card has no accuracy and a default score threshold."
        )
    else:
        print_scores(evaluation)
        messages.print(f"See what it finds in {output / PICTURE_FILE}")
    messages.print(f"Licence: {trained.card.licence}")
    messages.print(f"Serve it with: skewbox serve --model {shlex.quote(str(output))}")
