"""The one function that Dask runs. The scheduler imports it too, so it imports next to nothing."""

from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class Task:
    # A pickled Source, and DetectOptions as JSON. Each worker reads S3 with its own credentials.
    source: bytes = field(repr=False)
    options: str = field(repr=False)
    fingerprint: str
    blocks: tuple[int, ...]


@dataclass(frozen=True)
class Reply:
    """A task's results or its failure. If that were raised, Dask would log any signed URL."""

    worker: str
    results: list[bytes] = field(default_factory=list)
    # "unseen": another worker may do better. "passing": so may another try.
    fault: Literal["unseen", "passing", "final"] | None = None
    reason: str = ""


def resource_for(digest: str, precision: str) -> str:
    """Names the Dask resource that only workers with this model and precision offer."""
    return f"skewbox {digest} {precision}"


def run_blocks(task: Task) -> Reply:
    from distributed import get_worker

    worker = get_worker()
    return worker.task_runner.run(task, worker.address)  # type: ignore[attr-defined]
