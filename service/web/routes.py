"""The page's routes: its files, a job's boxes, and an input's picture tiles."""

import json
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from functools import lru_cache, partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from anyio import CapacityLimiter, to_thread
from fastapi import APIRouter, FastAPI, HTTPException, Query, Request, Response, params
from starlette.staticfiles import StaticFiles

from skewbox.model.structures.detections import Detections
from skewbox.service.core.errors import ConflictError, UnknownJobError
from skewbox.service.core.settings import Settings
from skewbox.service.geo.geometry import unwrap, unwrap_rings
from skewbox.service.geo.georeferencing import LONGITUDE_LATITUDE
from skewbox.service.jobs.records import InputStatus, JobSpec
from skewbox.service.jobs.scheduler import Scheduler
from skewbox.service.jobs.store import JobStore, result_of
from skewbox.service.web.pictures import Picture, PyramidBuilder, TileRenderer, find_picture
from skewbox.service.web.pyramid import SIDE
from skewbox.service.writers.preview import COLOURS

_PAGE_OF_INPUTS = 100

# A tile never changes, but no cache may give it to someone with another key.
_KEPT = {"Cache-Control": "private, max-age=86400, immutable", "Vary": "Authorization"}

_HEADERS = {
    # Swagger UI's style sheet holds its icons as data.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self' data:; connect-src 'self'; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    # Asked for again each time, so that an upgrade never mixes old files with new.
    "Cache-Control": "no-cache",
}


def objects_router(scheduler: Scheduler) -> APIRouter:
    router, store = APIRouter(prefix="/jobs/{id}"), scheduler.store

    def usual_score(spec: JobSpec) -> float:
        """The model's default, unless the job asked for more."""
        served = scheduler.models.served.get(spec.model)
        default = served.batcher.runtime.card.min_score if served else 0
        return max(default, spec.options.min_score or 0)

    # A mosaic's inputs lose objects when it finishes, hence `stored`.
    @lru_cache(maxsize=1 << 14)
    def count_above(job: str, index: int, stored: int, score: float) -> int:
        with store.open(job) as database:
            return int(np.sum(result_of(database, index).detections.scores >= score))

    @router.get("/overview")
    def overview(id: str, offset: Annotated[int, Query(ge=0, le=1 << 31)] = 0) -> dict[str, Any]:
        """A page of inputs, counted at the score that the slider starts from."""
        with store.open(id) as database:
            spec, state = database.spec(), database.state()
            texts = database.inputs_json(None, offset, _PAGE_OF_INPUTS)
        inputs, score = list(map(InputStatus.model_validate_json, texts)), usual_score(spec)
        count: int | None = sum(state.counts.values())
        if spec.options.min_score is not None and spec.options.min_score < score:
            for shown in inputs:
                shown.count = shown.count and count_above(id, shown.index, shown.count, score)
            count = (
                sum(shown.count or 0 for shown in inputs) if len(inputs) == state.total else None
            )
        listed = [shown.model_dump(include={"index", "name", "count", "error"}) for shown in inputs]
        return {"min_score": score, "count": count, "inputs": listed}

    @router.get("/inputs/{index}/boxes")
    def boxes(id: str, index: int) -> Response:
        """A line of JSON, then each of its `columns` as little-endian doubles."""
        with store.open(id) as database:
            result = result_of(database, index)
            name = database.entry(index).name
        columns = _columns(result.detections, result.metadata.crs)
        head = result.metadata.model_dump() | {
            "name": name,
            "classes": result.classes,
            "colours": COLOURS,
            "columns": list(columns),
        }
        line = json.dumps(head).encode()
        # A browser takes doubles in place only at a multiple of eight bytes.
        line += b" " * (7 - len(line) % 8) + b"\n"
        values = np.array(list(columns.values()), "<f8").tobytes()
        return Response(line + values, media_type="application/octet-stream")

    return router


def _columns(found: Detections, crs: str) -> dict[str, Any]:
    diagonals = found.columns["outline"][:, ::2]
    if crs == LONGITUDE_LATITUDE:
        east, north = unwrap(unwrap_rings(diagonals, 0).mean(axis=1), 0).T
    else:
        east, north = diagonals.mean(axis=1).T
    return {
        "score": found.scores,
        "label": found.labels,
        **dict(zip(("x", "y", "length", "width", "angle"), found.boxes.T, strict=True)),
        **{name: found.columns[name] for name in ("length_m", "width_m", "azimuth")},
        "east": east,
        "north": north,
    }


def pictures_router(store: JobStore) -> APIRouter:
    builder, reader = PyramidBuilder(), TileRenderer()
    # Apart from the threads that other requests share.
    opening = partial(to_thread.run_sync, limiter=CapacityLimiter(4))

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        yield
        reader.release()

    router = APIRouter(prefix="/jobs/{id}/inputs/{index}", lifespan=lifespan)

    @lru_cache(maxsize=64)
    def known(job: str, index: int) -> Picture:
        return find_picture(store, job, index)

    @contextmanager
    def while_stored(job: str) -> Iterator[None]:
        try:
            yield
        finally:
            if not store.exists(job):
                raise UnknownJobError("there is no such job; it may have been deleted")

    @router.get("/picture")
    async def prepare(id: str, index: int) -> dict[str, Any]:
        """Prepares an input's picture, for as long as somebody asks whether it is `ready`."""
        with while_stored(id):
            picture = await opening(find_picture, store, id, index)
            pyramid = picture.pyramid
            share = 1 if pyramid.is_built else await builder.advance(picture)
            return {
                "ready": pyramid.is_built,
                "progress": int(100 * share),
                "levels": pyramid.levels,
                "tile_side": SIDE,
            }

    @router.get("/tiles/{level}/{column}/{row}")
    async def tile(
        id: str, index: int, level: int, column: int, row: int, request: Request
    ) -> Response:
        with while_stored(id):
            picture, place = await opening(known, id, index), (level, column, row)
            pyramid = picture.pyramid
            if not pyramid.has(place):
                raise HTTPException(404, "the picture has no such tile")
            if level < pyramid.first_stored:
                data = await reader.read(picture, place, request)
            elif pyramid.is_built:
                data = await opening(pyramid.stored, place)
            else:
                raise ConflictError("the picture is not ready; ask for its /picture until it is")
            return Response(data, headers=_KEPT, media_type="image/jpeg")

    return router


def add_page(
    app: FastAPI, settings: Settings, scheduler: Scheduler, guarded: Sequence[params.Depends]
) -> None:
    """The files hold nothing of the user's, so only the calls that they make need the key."""
    files = StaticFiles(directory=Path(__file__).with_name("static"))

    @app.get("/static/{name:path}", include_in_schema=False)
    async def static(name: str, request: Request) -> Response:
        response = await files.get_response(name.lstrip("/"), request.scope)
        response.headers.update(_HEADERS)
        return response

    @app.get("/", include_in_schema=False)
    async def page(request: Request) -> Response:
        return await static("index.html", request)

    @app.get("/docs", include_in_schema=False)
    async def docs(request: Request) -> Response:
        return await static("docs.html", request)

    for router in (objects_router(scheduler), pictures_router(scheduler.store)):
        app.include_router(router, dependencies=guarded, include_in_schema=False)
