"""A run's numbers, step by step, as files for TensorBoard."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path

from tensorboardX import SummaryWriter

CURVES_FOLDER = "tensorboard"


@contextmanager
def open_curves(
    folder: Path, first_step: int | None = None
) -> Iterator[Callable[[int, Mapping[str, float]], None]]:
    """What an interrupted run wrote from `first_step` on is hidden, since it is done again."""
    # A relative path could be read as a URL. The suffix keeps two writers of one second apart.
    logs = folder.absolute() / CURVES_FOLDER
    suffix = f".{len(list(logs.glob('*'))):04}"
    writer = SummaryWriter(str(logs), purge_step=first_step, flush_secs=10, filename_suffix=suffix)

    def record(step: int, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            writer.add_scalar(name, value, step)

    with closing(writer):
        yield record
