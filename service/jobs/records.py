"""What is stored about a job and each of its inputs."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Literal

from pydantic import BaseModel, Field

from skewbox.model.config import Precision
from skewbox.service.batch.inputs import Skipped
from skewbox.service.batch.summary import Summary
from skewbox.service.inference.options import DetectOptions

Status = Literal["accepted", "running", "successful", "failed", "dismissed"]
FINISHED = ("successful", "failed")


def now() -> datetime:
    return datetime.now(UTC)


class JobSpec(BaseModel):
    """What was asked for. Only an upgrade that replaces the bundled model changes it."""

    options: DetectOptions
    mosaic: bool = False
    model: str
    model_folder: str
    model_digest: str
    # The input roots of the server that took the job.
    roots: list[str] = []
    uploaded: bool = False


class State(Summary):
    """A job's status and totals. It is small, however many inputs there are."""

    status: Status = "accepted"
    message: str | None = None
    created: datetime = Field(default_factory=now)
    started: datetime | None = None
    updated: datetime = Field(default_factory=now)
    finished: datetime | None = None
    model: str
    # Fixed before the first tile runs. Until then, None leaves it to the workers.
    precision: Precision | None
    # Tells a repeated request from another one with the same Idempotency-Key.
    request_digest: str = ""
    upload_bytes: int = 0

    skipped: int = 0
    # Inputs' worth of work done, parts of inputs included.
    done: float = 0
    seconds_left: float | None = None


class InputStatus(BaseModel):
    index: int
    name: str
    status: Status = "accepted"
    progress: int = 0
    count: int | None = None
    counts: dict[str, int] = {}
    error: str | None = None
    warnings: list[str] = []


@dataclass(frozen=True, slots=True)
class Entry:
    """An input. An upload's address is relative to its job's folder, which may be moved."""

    index: int
    name: str
    address: str
    sidecars: tuple[tuple[str, str], ...] = ()

    def failed(self, reason: str) -> InputStatus:
        return InputStatus(
            index=self.index, name=self.name, status="failed", progress=100, error=reason
        )


@dataclass
class Inputs:
    entries: list[Entry]
    skipped: list[Skipped] = field(default_factory=list)
    # Why some of the entries have failed already.
    errors: dict[int, str] = field(default_factory=dict)
