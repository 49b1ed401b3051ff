"""`skewbox train`."""

from collections import deque
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Annotated

from typer import Option

from skewbox.model.config import PRESETS
from skewbox.service.cli.shared import messages, progress_bar
from skewbox.service.scene.errors import OptionError


def command(
    data: Annotated[
        Path,
        Option(
            help="A DOTA folder (images/ and labelTxt/), or one that has them as train/ and val/"
        ),
    ],
    output: Annotated[Path, Option("--output", "-o", help="The model folder to write")],
    val: Annotated[Path | None, Option(help="A DOTA folder to score the finished model on")] = None,
    preset: Annotated[
        str | None, Option(help=f"{', '.join(PRESETS)}. Default: that of --init, or nano")
    ] = None,
    init: Annotated[
        Path | None, Option(help="A model to start from. Default: ImageNet weights")
    ] = None,
    resume: Annotated[
        bool,
        Option("--resume", help="Continue the run in the output folder, with its own settings"),
    ] = False,
    epochs: Annotated[float | None, Option(min=0.001, help="Default: the preset's")] = None,
    batch_size: Annotated[int | None, Option(min=1, help="Default: the preset's")] = None,
    seed: Annotated[int, Option(min=0, help="Of the initial weights and every random choice")] = 0,
    credit: Annotated[str | None, Option(help="For the card: where the data came from")] = None,
    licence: Annotated[str | None, Option(help="For the card: the weights' licence")] = None,
    gsd_range: Annotated[
        tuple[float, float] | None,
        Option(help="For the card: the data's finest and coarsest metres a pixel"),
    ] = None,
) -> None:
    """Train a model on labelled images, and leave it ready to serve.

    Example: skewbox train --data dota -o my-model
    """
    from skewbox.model.data.dota import is_dota_folder
    from skewbox.service.cli.labels import print_scores, read_split
    from skewbox.service.learning.training import NewRun, train

    if gsd_range is not None and not 0 < gsd_range[0] <= gsd_range[1]:
        raise OptionError("--gsd-range needs two positive numbers, the smaller first")
    training = read_split(data, "train")
    validation = read_split(val or data, "val") if val or is_dota_folder(data / "val") else None
    new_run = NewRun(
        preset=preset,
        init=init,
        epochs=epochs,
        batch_size=batch_size,
        seed=seed,
        credit=credit,
        licence=licence,
        gsd_range=gsd_range,
    )
    losses: deque[float] = deque(maxlen=100)
    with progress_bar() as show:

        def on_step(done: int, total: int, loss: float) -> None:
            losses.append(loss)
            show(
                "Exporting" if done == total else f"Training, loss {mean(losses):.3f}", done, total
            )

        evaluation = train(
            output,
            training,
            validation,
            None if resume else new_run,
            on_step=on_step,
            on_evaluation=partial(show, "Scoring"),
        )
    if evaluation is None:
        messages.print(
            "With no validation data, the card has no accuracy and a default score threshold."
        )
    else:
        print_scores(evaluation)
    messages.print(f"Serve it with: skewbox serve --model {output}")
