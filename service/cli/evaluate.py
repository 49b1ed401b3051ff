"""`skewbox eval`."""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Option

from skewbox.service.cli.shared import (
    Backend,
    Model,
    Precision,
    chosen_runtime,
    messages,
    progress_bar,
)
from skewbox.service.scene.errors import OptionError


def command(
    data: Annotated[
        Path, Option(help="A DOTA folder (images/ and labelTxt/), or one that has it as val/")
    ],
    model: Model = None,
    backend: Backend = None,
    precision: Precision = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON instead of a table")] = False,
    record: Annotated[
        bool, Option("--record", help="Write the result into the card of --model")
    ] = False,
) -> None:
    """Score a model on labelled images: average precision at IoU 0.5, by class.

    Example: skewbox eval --data dota/val
    """
    from skewbox.model.card import write_card
    from skewbox.service.cli.labels import print_scores, read_split
    from skewbox.service.learning.evaluation import evaluate, with_evaluation

    if record and model is None:
        raise OptionError("--record needs --model, the folder whose card it writes")
    labels = read_split(data, "val")
    runtime = chosen_runtime(model, backend, precision)
    if unknown := {name for own in labels.values() for name in own.names} - set(
        runtime.card.classes
    ):
        messages.print(
            f"Not scored, since the model has no such class: {', '.join(sorted(unknown))}"
        )
    with progress_bar() as show:
        evaluation = evaluate(runtime, labels, partial(show, "Scoring"))
    if as_json:
        print(evaluation.accuracy.model_dump_json(indent=2))
    else:
        print_scores(evaluation)
    if record and model is not None:
        write_card(with_evaluation(runtime.card, evaluation), model)
