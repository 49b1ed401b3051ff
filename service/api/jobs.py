"""`/jobs`."""

import shutil
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

from anyio import CancelScope, to_thread
from fastapi import APIRouter, Header, Query, Request
from fastapi.responses import Response
from pydantic import Field, FiniteFloat

from skewbox.model.config import Record
from skewbox.service.api.answers import PROBLEMS, FileStream, choose_batcher, file_headers
from skewbox.service.api.job_requests import JobQuery, NamedInputs, read_named, submit
from skewbox.service.api.job_views import (
    PAGE_OF_INPUTS,
    Job,
    JobList,
    JobSummary,
    Link,
    job_json,
    summarise,
)
from skewbox.service.api.quota import Quota, Share
from skewbox.service.api.turns import Traffic
from skewbox.service.api.uploads import Upload, receive
from skewbox.service.jobs.errors import ConflictError
from skewbox.service.jobs.records import State, Status
from skewbox.service.jobs.results import Results, Sieve
from skewbox.service.jobs.runner import Runner
from skewbox.service.scene.errors import NoRoomError
from skewbox.service.scene.formats import FORMATS
from skewbox.service.scene.options import CommaSeparated, FormatName
from skewbox.service.scene.sources.supervision import naming_a_full_disk

_FILES = {"type": "array", "items": {"type": "string", "format": "binary"}}
_FORM = {"image": _FILES, "sidecar": _FILES, "aoi": {"type": "string"}}
_BODIES = {
    "application/json": {"schema": NamedInputs.model_json_schema()},
    "multipart/form-data": {"schema": {"type": "object", "properties": _FORM}},
}
_RESULTS: dict[int | str, dict[str, Any]] = {
    200: {
        "description": "The objects, input by input and best score first",
        "content": {known.job_media_type: {} for known in FORMATS.values()},
    }
}
_MOST = 1 << 31


class ListQuery(Record):
    status: Status | None = None
    limit: int = Field(20, ge=1, le=1000)
    offset: int = Field(0, ge=0, le=_MOST)
    after: str | None = Field(None, description="The id of the last job on the page before")


class InputsQuery(Record):
    status: Status | None = Field(None, description="List only the inputs in this state")
    limit: int = Field(PAGE_OF_INPUTS, ge=0, le=_MOST, description="Of inputs, and skipped files")
    offset: int = Field(0, ge=0, le=_MOST)


class ResultsQuery(Record):
    format: FormatName | None = Field(None, description="Default: the one submitted")
    input: int | None = Field(None, description="The index of one input, from 0")
    min_score: FiniteFloat | None = Field(
        None, ge=0, le=1, description="Leave out the objects that score lower"
    )
    classes: Annotated[tuple[str, ...] | None, CommaSeparated] = Field(
        None, description="Comma-separated class names. Default: all"
    )


def jobs_router(runner: Runner, uploads: Path, quota: Quota) -> APIRouter:
    router, store = APIRouter(prefix="/jobs", responses=PROBLEMS), runner.store
    settings, served, traffic = store.settings, runner.models.served, Traffic(store.settings)
    batchers = {name: model.batcher for name, model in served.items()}

    def shown(job: str, **page: Any) -> str:
        with store.open(job) as database:
            return job_json(database, job, store.obstacles.get(job), **page)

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
            resources.enter_context(traffic.place())
            folder = await to_thread.run_sync(new_folder, resources)
            body: NamedInputs | Upload
            if request.headers.get("content-type", "").lower().startswith("multipart/"):
                if not idempotency_key:
                    size = int(request.headers.get("content-length", 0))
                    await to_thread.run_sync(store.check_room, size)
                share, most = resources.enter_context(Share(quota)), settings.max_job_inputs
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
            runner.wake()
        return Response(text, 202, {"Location": f"/jobs/{job}"}, "application/json")

    @router.get("")
    def list_jobs(query: Annotated[ListQuery, Query()]) -> JobList:
        """Newest first, without their inputs."""
        states = [
            (job, state)
            for job, state in reversed(store.states().items())
            if query.status in (None, state.status) and (not query.after or job < query.after)
        ][query.offset :]
        page = [summarise(j, state, store.obstacles.get(j)) for j, state in states[: query.limit]]
        links = []
        if len(states) > len(page):
            chosen = f"&status={query.status}" if query.status else ""
            href = f"/jobs?limit={query.limit}&after={page[-1].id}{chosen}"
            links.append(Link(rel="next", href=href))
        return JobList(jobs=page, links=links)

    @router.get("/{id}", response_model=Job)
    def show_job(id: str, query: Annotated[InputsQuery, Query()]) -> Response:
        """Its progress and counts, and a page of its inputs."""
        return Response(shown(id, **dict(query)), media_type="application/json")

    @router.get("/{id}/results", response_class=Response, responses=_RESULTS)
    def job_results(id: str, query: Annotated[ResultsQuery, Query()]) -> Response:
        """Streams the objects of every successful input, each with its `image`."""
        with ExitStack() as resources:
            database = resources.enter_context(store.open(id))
            sieve = Sieve(query.min_score, query.classes)
            results = Results(database, id, query.format, query.input, sieve)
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
        runner.wake()
        summary = summarise(id, state, None)
        return summary.model_copy(update={"status": "dismissed", "links": [], "seconds_left": None})

    return router
