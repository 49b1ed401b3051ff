"""The one function that Dask runs. The scheduler imports it too, so it imports next to nothing."""

from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class Task:
    # A pickled Source, and DetectOptions as JSON. Each worker reads S3 with its own credentials.
    source: bytes = field(repr=False)
    options: str = field(repr=False)
    stamp: str
    blocks: tuple[int, ...]


@dataclass(frozen=True)
class Reply:
    """A failure is a value too, or Dask would log the task, and any signed URL in it."""

    worker: str
    results: list[bytes] = field(default_factory=list)
    # "unseen": another worker may do better. "passing": so may another try.
    fault: Literal["unseen", "passing", "final"] | None = None
    reason: str = ""


def resource_for(digest: str, precision: str) -> str:
    """Dask sends a task only to the workers that offer this."""
    return f"skewbox {digest} {precision}"


def search_blocks(task: Task) -> Reply:
    from distributed import get_worker

    worker = get_worker()
    return worker.searcher.search(task, worker.address)  # type: ignore[attr-defined]
