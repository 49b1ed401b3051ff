"""Options and output that several commands have in common."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich import progress
from rich.console import Console

if TYPE_CHECKING:
    from skewbox.export.runtimes.base import Runtime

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
    """By the flags that were given, and otherwise by the same variables as the server."""
    from skewbox.export.backends import load_runtime
    from skewbox.service.settings import Settings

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
