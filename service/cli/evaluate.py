"""`skewbox eval`."""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Option

from skewbox.service.cli.shared import (
    Backend,
    ClassField,
    ClassName,
    Data,
    Model,
    Precision,
    chosen_runtime,
    messages,
    print_scores,
    progress_bar,
)
from skewbox.service.core.errors import OptionError


def command(
    data: Data,
    model: Model = None,
    backend: Backend = None,
    precision: Precision = None,
    split: Annotated[
        str | None, Option(help="train, trainval, val or test. Default: val, else test, else all")
    ] = None,
    class_field: ClassField = None,
    class_name: ClassName = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON instead of a table")] = False,
    curves: Annotated[
        Path | None, Option(help="An .svg file to draw the precision-recall curves in")
    ] = None,
    task1: Annotated[
        Path | None, Option(help="A folder for DOTA's submission files. Needs no labels")
    ] = None,
    record: Annotated[
        bool, Option("--record", help="Write the result into the card of --model")
    ] = False,
) -> None:
    """Score a model on labelled images, by class.

    \b
    Examples:
      skewbox eval --data dota/val
      skewbox eval --data my-data --model my-model --curves curves.svg
      skewbox eval --data dota --split test --task1 submission/
    """
    from skewbox.model.data.options import DatasetOptions
    from skewbox.model.data.samples import match_classes
    from skewbox.model.store.card import write_card
    from skewbox.model.store.hub import is_own_folder
    from skewbox.service.datasets.dataset import SCORING_SPLITS, Dataset
    from skewbox.service.datasets.splits import describe_dataset, describe_split
    from skewbox.service.io.gdal import limit_block_cache
    from skewbox.service.workflows.evaluate import check_scorable, predict, score, with_evaluation
    from skewbox.service.workflows.reports import check_names, draw_curves, write_task1

    if record and not is_own_folder(model):
        raise OptionError("--record needs --model, the folder whose card it writes")
    if curves is not None and curves.suffix.lower() != ".svg":
        raise OptionError(f"--curves needs a name that ends in .svg, unlike {curves}")
    limit_block_cache()
    dataset = Dataset(data, DatasetOptions(class_field=class_field, class_name=class_name))
    chosen = dataset.find_split(split, SCORING_SPLITS)
    is_scored = dataset.has_labels(chosen) or not task1 or as_json or curves or record
    images = dataset.read(chosen) if is_scored else dataset.read_images(chosen)
    counts = describe_split("Scoring", images) if is_scored else []
    messages.print("\n".join(describe_dataset(dataset) + counts))
    runtime = chosen_runtime(model, backend, precision or ("fp32" if record else None))
    classes = runtime.card.classes
    if is_scored:
        check_scorable(images, classes)
    if unknown := images.counts().keys() - match_classes(images.counts(), classes):
        messages.print(
            f"Not scored, since the model has no such class: {', '.join(sorted(unknown))}"
        )
    if task1 is not None:
        check_names(images)
    for folder in filter(None, (task1, curves and curves.parent)):
        folder.mkdir(parents=True, exist_ok=True)
    with progress_bar() as show:
        found = predict(runtime, images, partial(show, "Searching"))
    if task1 is not None:
        write_task1(images, found, classes, task1)
        messages.print(f"Wrote {len(classes)} Task1 files to {task1}")
    if not is_scored:
        return
    evaluation = score(runtime, images, found)
    if as_json:
        print(evaluation.scores.model_dump_json(indent=2))
    else:
        print_scores(evaluation)
    if curves is not None:
        draw_curves(evaluation.rankings, curves)
    if record:
        write_card(with_evaluation(runtime.card, evaluation), Path(str(model)))
