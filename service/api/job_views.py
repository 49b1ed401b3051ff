"""A job as the API shows it. States and field names follow OGC API Processes."""

from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, Field

from skewbox.service.jobs.database import Database
from skewbox.service.jobs.records import InputStatus, Skipped, State, Status
from skewbox.service.jobs.results import warnings_of

PAGE_OF_INPUTS = 10_000


class Link(BaseModel):
    rel: str
    href: str


class InputCounts(BaseModel):
    total: int
    successful: int
    failed: int
    skipped: int = Field(description="Files in folders that were not taken for images")


class JobSummary(BaseModel):
    id: str
    type: Literal["process"] = "process"
    status: Status
    message: str | None = Field(description="Why the job is paused, or has failed")
    progress: int = Field(ge=0, le=100)
    seconds_left: float | None
    created: datetime
    started: datetime | None
    updated: datetime
    finished: datetime | None
    model: str
    precision: str | None
    input_counts: InputCounts
    counts: dict[str, int] = Field(description="Of objects in the finished inputs, by class")
    warnings: list[str]
    links: list[Link]


class Job(JobSummary):
    inputs: list[InputStatus]
    skipped: list[Skipped]


class JobList(BaseModel):
    jobs: list[JobSummary]
    links: list[Link]


def summarise(job: str, state: State, obstacle: str | None) -> JobSummary:
    paused = [f"Paused: {obstacle}"] if obstacle and not state.finished else []
    links = [Link(rel="self", href=f"/jobs/{job}")]
    if state.finished:
        links.append(Link(rel="results", href=f"/jobs/{job}/results"))
    fields: dict[str, Any] = dict(state)
    fields |= {
        "message": paused[0] if paused else state.message,
        "progress": 100 if state.finished else min(99, int(100 * state.done / (state.total or 1))),
        "seconds_left": None if paused else state.seconds_left,
        "input_counts": dict(state),
        "warnings": paused + warnings_of(state),
    }
    return JobSummary(id=job, links=links, **fields)


def job_json(
    database: Database,
    job: str,
    obstacle: str | None,
    status: str | None = None,
    offset: int = 0,
    limit: int = PAGE_OF_INPUTS,
) -> str:
    """A `Job`, with its two long lists spliced in as they are stored."""
    with database.transaction(writing=False):
        state = database.state()
        inputs = database.inputs_json(status, offset, limit + 1)
        skipped = [] if status else database.skipped_json(offset, limit + 1)
    summary = summarise(job, state, obstacle)
    if limit and max(len(inputs), len(skipped)) > limit:
        query = f"offset={offset + limit}&limit={limit}" + (f"&status={status}" if status else "")
        summary.links.append(Link(rel="next", href=f"/jobs/{job}?{query}"))
    lists = f'"inputs":[{",".join(inputs[:limit])}],"skipped":[{",".join(skipped[:limit])}]'
    return f"{summary.model_dump_json()[:-1]},{lists}}}"
