"""Options and output that several commands have in common."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich import progress
from rich.console import Console
from rich.table import Table
from typer import Option

from skewbox.model.store.card import COMMON_CLASS_SIZE

if TYPE_CHECKING:
    from skewbox.export.runtimes.base import Runtime
    from skewbox.service.workflows.evaluate import Evaluation


Model = Annotated[
    str | None, typer.Option(help="A model folder, or hf://owner/name. Default: the bundled model")
]
Backend = Annotated[
    str | None, typer.Option(help="auto, tensorrt, cuda, onnxruntime-cuda, onnxruntime or torch")
]
Precision = Annotated[str | None, typer.Option(help="auto, fp32, fp16 or int8")]

# File and class names are text, never markup.
messages = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
results = Console(markup=False, highlight=False, emoji=False)

_SECONDS_BETWEEN_LOG_LINES = 30

DATA_HELP = (
    "Labelled images: DOTA, DIOR-R, HRSC2016, YOLO-OBB, COCO, or GeoTIFFs with GeoJSON or a "
    "GeoPackage. A folder, or the one file that labels it"
)
Data = Annotated[Path, Option(help=DATA_HELP)]
ClassField = Annotated[
    str | None, Option(help="For GIS labels: the attribute that holds the class. Default: found")
]
ClassName = Annotated[str | None, Option(help="For GIS labels: one class for every object")]


@contextmanager
def loading_for_good() -> Iterator[None]:
    """Hides what is imported from the garbage collector, which would spend a fifth of a short run
    looking through it, at the start and again at exit."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def chosen_runtime(
    model: str | None, backend: str | None, precision: str | None, data_dir: Path | None = None
) -> "Runtime":
    """Opens the runtime that the flags choose, or else the same variables as the server's."""
    from skewbox.export.selection import load_runtime
    from skewbox.service.core.settings import Settings

    settings = Settings.load(
        model=model and [model], backend=backend, precision=precision, data_dir=data_dir
    )
    return load_runtime(
        settings.models[0], settings.engine_cache, settings.backend, settings.precision
    )


@contextmanager
def progress_bar() -> Iterator[Callable[[str, int, int], None]]:
    """Yields a function of a label, the work done and the work in all.

    Where standard error is not a terminal, it prints a line now and then instead.
    """
    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        console=messages,
        transient=True,
        redirect_stdout=False,
        disable=not messages.is_terminal,
    )
    task, logged = bar.add_task("Starting", total=None), bar.get_time()

    def show(label: str, done: int, total: int) -> None:
        nonlocal logged
        bar.update(task, description=label, completed=done, total=total)
        if bar.disable and bar.get_time() - logged > _SECONDS_BETWEEN_LOG_LINES:
            messages.print(f"{label}: {done}/{total}")
            logged = bar.get_time()

    with bar:
        yield show


def print_scores(evaluation: "Evaluation") -> None:
    scores, common = evaluation.scores, evaluation.common_classes
    table = Table("Class", box=None, pad_edge=False)
    for heading in ("Objects", "AP50", "AP50 VOC07", "AP50:95"):
        table.add_column(heading, justify="right")

    def add(name: str, count: str, *values: float | None) -> None:
        table.add_row(name, count, *(f"{value:.2f}" for value in values))

    for name, ranking in evaluation.rankings.items():
        values = scores.ap50[name], scores.ap50_voc07[name], scores.ap50_95[name]
        add(f"{name} *" if name in common else name, f"{ranking.object_count:,}", *values)
    add(
        f"mAP, all {len(scores.ap50)} classes",
        "",
        scores.map50,
        scores.map50_voc07,
        scores.map50_95,
    )
    if common:
        add(f"mAP, {len(common)} common classes", "", scores.common_map50)
    results.print(table)
    if common:
        results.print(
            f"* common: at least {COMMON_CLASS_SIZE:,} objects in the model's training data"
        )
