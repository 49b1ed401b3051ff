"""`/jobs`: its requests, routes and responses. States and field names follow OGC API Processes."""

import asyncio
import hashlib
import shutil
import tempfile
from contextlib import ExitStack
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

from anyio import CancelScope, to_thread
from fastapi import APIRouter, Header, HTTPException, Query, Request
from fastapi.responses import Response
from pydantic import BaseModel, Field, FiniteFloat, StringConstraints, ValidationError
from pydantic_core import to_json

from skewbox.model.config import Record
from skewbox.service.api.responses import (
    PROBLEMS,
    DetectionQuery,
    FileStream,
    choose_batcher,
    file_headers,
)
from skewbox.service.api.uploads import Upload, receive
from skewbox.service.batch.inputs import Skipped, distinct, expand
from skewbox.service.core.errors import ConflictError, MissingError, NoRoomError, TooLargeError
from skewbox.service.core.limits import AdmissionControl, Quota, QuotaShare, naming_a_full_disk
from skewbox.service.core.parsing import CommaSeparated, describe_invalid
from skewbox.service.core.settings import Settings
from skewbox.service.inference.options import FormatName
from skewbox.service.inference.plan import check_options
from skewbox.service.io.sources import requested_source
from skewbox.service.jobs.database import Database
from skewbox.service.jobs.records import Entry, Inputs, InputStatus, JobSpec, State, Status
from skewbox.service.jobs.results import JobResults, ResultFilter, warnings_of
from skewbox.service.jobs.scheduler import Scheduler, Served
from skewbox.service.jobs.store import JobStore
from skewbox.service.writers import FORMATS

PAGE_OF_INPUTS = 10_000

_MAX_JSON_BYTES = 32 << 20
_HOW_TO_SEND = (
    'send {"inputs": ["path, folder or URL", ...]} or upload with curl -F image=@FILE, and put '
    "options in the URL"
)

_FILES = {"type": "array", "items": {"type": "string", "format": "binary"}}
_FORM = {"image": _FILES, "sidecar": _FILES, "aoi": {"type": "string"}}
_RESULTS: dict[int | str, dict[str, Any]] = {
    200: {
        "description": "The objects, input by input and best score first",
        "content": {known.job_media_type: {} for known in FORMATS.values()},
    }
}
_MOST = 1 << 31


class Link(BaseModel):
    rel: str
    href: str


class InputCounts(BaseModel):
    total: int
    successful: int
    failed: int
    skipped: int = Field(description="The files in folders that were not taken for images")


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
    counts: dict[str, int] = Field(
        description="The number of objects in the finished inputs, by class"
    )
    warnings: list[str]
    links: list[Link]


class Job(JobSummary):
    inputs: list[InputStatus]
    skipped: list[Skipped]


class JobList(BaseModel):
    jobs: list[JobSummary]
    links: list[Link]


def summarise(job: str, state: State, blocked_reason: str | None) -> JobSummary:
    paused = [f"Paused: {blocked_reason}"] if blocked_reason and not state.finished else []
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
    blocked_reason: str | None,
    status: str | None = None,
    offset: int = 0,
    limit: int = PAGE_OF_INPUTS,
) -> str:
    """A `Job`, with its two long lists spliced in as they are stored."""
    with database.transaction(writing=False):
        state = database.state()
        inputs = database.inputs_json(status, offset, limit + 1)
        skipped = [] if status else database.skipped_json(offset, limit + 1)
    summary = summarise(job, state, blocked_reason)
    if limit and max(len(inputs), len(skipped)) > limit:
        query = f"offset={offset + limit}&limit={limit}" + (f"&status={status}" if status else "")
        summary.links.append(Link(rel="next", href=f"/jobs/{job}?{query}"))
    lists = f'"inputs":[{",".join(inputs[:limit])}],"skipped":[{",".join(skipped[:limit])}]'
    return f"{summary.model_dump_json()[:-1]},{lists}}}"


class JobQuery(DetectionQuery):
    mosaic: bool = Field(
        False, description="The inputs are parts of one picture: merge objects that they share"
    )


class NamedInputs(Record):
    inputs: list[Annotated[str, StringConstraints(min_length=1, max_length=8192)]] = Field(
        min_length=1, description="Files, folders, globs and URLs inside SKEWBOX_INPUT_ROOTS"
    )
    aoi: dict[str, Any] | str | None = Field(None, description="GeoJSON polygons to search")


async def read_named(request: Request, settings: Settings) -> NamedInputs:
    body, limit = bytearray(), min(_MAX_JSON_BYTES, settings.max_upload_bytes)
    chunks, deadline = request.stream(), settings.max_request_seconds
    try:
        async with asyncio.timeout(deadline):
            while chunk := await asyncio.wait_for(anext(chunks, b""), settings.max_stall_seconds):
                body += chunk
                if len(body) > limit:
                    raise TooLargeError(f"the JSON is over {limit:,} bytes; name a folder instead")
    except TimeoutError:
        raise HTTPException(408, "the request stalled; send it again") from None
    try:
        return NamedInputs.model_validate_json(body.removeprefix(b"\xef\xbb\xbf"))
    except ValidationError as error:
        errors = [part | {"loc": ("body", *part["loc"][:1])} for part in error.errors()[:3]]
        raise HTTPException(422, f"{describe_invalid(errors)}; {_HOW_TO_SEND}") from None


def submit(
    store: JobStore,
    folder: Path,
    served: Served,
    query: JobQuery,
    body: NamedInputs | Upload,
    key: str | None,
) -> str:
    """The id of the new job, or of the one that `key` already stands for."""
    settings, runtime = store.settings, served.batcher.runtime
    aoi = to_json(body.aoi).decode() if isinstance(body.aoi, dict) else body.aoi
    spec = JobSpec(
        options=query.options(aoi),
        mosaic=query.mosaic,
        model=runtime.card.name,
        model_folder=str(served.folder),
        model_digest=served.digest,
        roots=settings.input_roots,
        uploaded=isinstance(body, Upload),
    )
    check_options(spec.options, runtime.card)
    # A coordinator's own best precision need not be that of its workers.
    open_choice = settings.scheduler and settings.precision == "auto" and not spec.uploaded
    state = State(model=spec.model, precision=None if open_choice else runtime.precision)
    files = [path for path in sorted(folder.rglob("*")) if path.is_file()]
    state.upload_bytes = sum(path.stat().st_size for path in files)
    if key:
        state.request_digest = _digest(query, body, files)
        if job := store.repeated(key, state):
            return job
    inputs = _uploaded(body, folder) if isinstance(body, Upload) else _named(body, settings)
    state.total, state.skipped = len(inputs.entries), len(inputs.skipped)
    state.done = state.failed = len(inputs.errors)
    return store.add(folder, spec, state, inputs, key)


def _uploaded(upload: Upload, folder: Path) -> Inputs:
    names = distinct(source.name for source in upload.sources)
    return Inputs(
        [
            Entry(index, name, Path(source.path).relative_to(folder).as_posix(), source.sidecars)
            for index, (name, source) in enumerate(zip(names, upload.sources, strict=True))
        ]
    )


def _named(body: NamedInputs, settings: Settings) -> Inputs:
    found = expand(
        body.inputs,
        partial(requested_source, roots=settings.input_roots, limits=settings.limits),
        settings.max_job_inputs,
    )
    if all(image.error for image in found.images):
        raise MissingError(found.images[0].error)
    names = distinct(image.source.name for image in found.images)
    entries = [
        Entry(index, name, str(image.source.path))
        for index, (name, image) in enumerate(zip(names, found.images, strict=True))
    ]
    errors = {index: image.error for index, image in enumerate(found.images) if image.error}
    return Inputs(entries, found.skipped, errors)


def _digest(query: JobQuery, body: NamedInputs | Upload, files: list[Path]) -> str:
    named = [source.name for source in body.sources] if isinstance(body, Upload) else body.inputs
    digest = hashlib.sha256(to_json([query.model_dump(exclude_defaults=True), body.aoi, named]))
    for path in files:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


_BODIES = {
    "application/json": {"schema": NamedInputs.model_json_schema()},
    "multipart/form-data": {"schema": {"type": "object", "properties": _FORM}},
}


class ListQuery(Record):
    status: Status | None = None
    limit: int = Field(20, ge=1, le=1000)
    offset: int = Field(0, ge=0, le=_MOST)
    after: str | None = Field(None, description="The id of the last job on the page before")


class InputsQuery(Record):
    status: Status | None = Field(None, description="The state of the inputs to list")
    limit: int = Field(
        PAGE_OF_INPUTS, ge=0, le=_MOST, description="The most inputs and skipped files to list"
    )
    offset: int = Field(0, ge=0, le=_MOST)


class ResultsQuery(Record):
    format: FormatName | None = Field(
        None, description="The output format. Default: the one submitted"
    )
    input: int | None = Field(None, description="The index of one input, from 0")
    min_score: FiniteFloat | None = Field(
        None, ge=0, le=1, description="The lowest score to report"
    )
    classes: Annotated[tuple[str, ...] | None, CommaSeparated] = Field(
        None, description="Comma-separated class names. Default: all"
    )


def jobs_router(
    scheduler: Scheduler, uploads: Path, quota: Quota, admission: AdmissionControl
) -> APIRouter:
    router, store = APIRouter(prefix="/jobs", responses=PROBLEMS), scheduler.store
    settings, served = store.settings, scheduler.models.served
    batchers = {name: model.batcher for name, model in served.items()}

    def shown(job: str, **page: Any) -> str:
        with store.open(job) as database:
            return job_json(database, job, store.blocked_reasons.get(job), **page)

    def new_folder(resources: ExitStack) -> Path:
        with naming_a_full_disk():
            folder = tempfile.mkdtemp(dir=uploads)
        resources.callback(shutil.rmtree, folder, ignore_errors=True)
        return Path(folder).absolute()

    @router.post(
        "", status_code=202, response_model=Job, openapi_extra={"requestBody": {"content": _BODIES}}
    )
    async def submit_job(
        request: Request,
        query: Annotated[JobQuery, Query()],
        idempotency_key: Annotated[str | None, Header(max_length=1024)] = None,
    ) -> Response:
        """Stores a batch of images to search, and answers once it is safe on disk."""
        batcher = await to_thread.run_sync(choose_batcher, query, batchers)
        resources = ExitStack()
        try:
            resources.enter_context(admission.place())
            folder = await to_thread.run_sync(new_folder, resources)
            body: NamedInputs | Upload
            if request.headers.get("content-type", "").lower().startswith("multipart/"):
                if not idempotency_key:
                    size = int(request.headers.get("content-length", 0))
                    await to_thread.run_sync(store.check_room, size)
                share, most = resources.enter_context(QuotaShare(quota)), settings.max_job_inputs
                body = await receive(request, folder, settings, share, max_images=most)
            else:
                body = await read_named(request, settings)
            model = served[batcher.runtime.card.name]
            job = await to_thread.run_sync(
                submit, store, folder, model, query, body, idempotency_key
            )
        finally:
            with CancelScope(shield=True):
                await to_thread.run_sync(resources.close)
        try:
            text = await to_thread.run_sync(shown, job)
        finally:
            scheduler.wake()
        return Response(text, 202, {"Location": f"/jobs/{job}"}, "application/json")

    @router.get("")
    def list_jobs(query: Annotated[ListQuery, Query()]) -> JobList:
        """Lists the jobs, newest first, without their inputs."""
        states = [
            (job, state)
            for job, state in reversed(store.states().items())
            if query.status in (None, state.status) and (not query.after or job < query.after)
        ][query.offset :]
        page = [
            summarise(j, state, store.blocked_reasons.get(j)) for j, state in states[: query.limit]
        ]
        links = []
        if len(states) > len(page):
            chosen = f"&status={query.status}" if query.status else ""
            href = f"/jobs?limit={query.limit}&after={page[-1].id}{chosen}"
            links.append(Link(rel="next", href=href))
        return JobList(jobs=page, links=links)

    @router.get("/{id}", response_model=Job)
    def show_job(id: str, query: Annotated[InputsQuery, Query()]) -> Response:
        """Shows a job's progress and counts, and a page of its inputs."""
        return Response(shown(id, **dict(query)), media_type="application/json")

    @router.get("/{id}/results", response_class=Response, responses=_RESULTS)
    def job_results(id: str, query: Annotated[ResultsQuery, Query()]) -> Response:
        """Streams the objects of every successful input, each with its `image`."""
        with ExitStack() as resources:
            resources.enter_context(admission.place())
            database = resources.enter_context(store.open(id))
            result_filter = ResultFilter(query.min_score, query.classes)
            results = JobResults(database, id, query.format, query.input, result_filter)
            kind = FORMATS[results.format]
            headers = file_headers(
                kind.job_media_type,
                f"{id}{'' if query.input is None else f'-{query.input}'}{kind.job_suffix}",
                None if kind.holds_metadata else results.metadata["warnings"],
            )
            return FileStream(lambda: results.write(uploads), headers, resources.pop_all())

    @router.delete("/{id}")
    def delete_job(id: str) -> JobSummary:
        """Stops the job, and removes it with its uploads and results."""
        try:
            with store.open(id) as database:
                state = database.state()
        except (ConflictError, NoRoomError):
            # A job that cannot be read can still be deleted.
            state = State(model="", precision=None)
        store.delete(id)
        scheduler.wake()
        summary = summarise(id, state, None)
        return summary.model_copy(update={"status": "dismissed", "links": [], "seconds_left": None})

    return router
