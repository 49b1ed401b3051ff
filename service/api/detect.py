"""`POST /detect`."""

import asyncio
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

from anyio import CapacityLimiter, to_thread
from fastapi import APIRouter, HTTPException, Query, Request
from fastapi.responses import Response, StreamingResponse
from pydantic import Field
from starlette.requests import ClientDisconnect

from skewbox.service.api import problems
from skewbox.service.api.uploads import receive_image
from skewbox.service.scene import geojson
from skewbox.service.scene.batcher import Batcher
from skewbox.service.scene.options import DetectOptions
from skewbox.service.scene.pipeline import Answer, check_options, detect
from skewbox.service.scene.raster import Source
from skewbox.service.settings import Settings

_BINARY = {"type": "string", "format": "binary"}
_FORM = {"type": "object", "properties": {"image": _BINARY}, "required": ["image"]}
_BODIES = {
    "multipart/form-data": {"schema": _FORM},
    "application/octet-stream": {"schema": _BINARY},
}
_RESPONSES: dict[int | str, dict[str, Any]] = {
    200: {"description": "The objects, best score first", "content": {geojson.MEDIA_TYPE: {}}},
    "4XX": {
        "description": "A problem document whose detail names the cause",
        "content": {problems.MEDIA_TYPE: {"schema": problems.Problem.model_json_schema()}},
    },
}


class DetectQuery(DetectOptions):
    model: str | None = Field(None, description="One of the served models. Default: the first")


class _Admission:
    """Counts requests in flight. It is used from the event loop alone, so it needs no lock."""

    def __init__(self, limit: int) -> None:
        self._free = limit

    @contextmanager
    def place(self) -> Iterator[None]:
        if not self._free:
            detail = "the server has as many requests as SKEWBOX_MAX_REQUESTS allows; try again"
            raise HTTPException(429, detail, {"Retry-After": "1"})
        self._free -= 1
        try:
            yield
        finally:
            self._free += 1


def detect_router(settings: Settings, batchers: Mapping[str, Batcher], uploads: Path) -> APIRouter:
    router = APIRouter()
    admission, searching = _Admission(settings.max_requests), CapacityLimiter(settings.max_scenes)

    @router.post(
        "/detect",
        response_class=Response,
        responses=_RESPONSES,
        openapi_extra={"requestBody": {"required": True, "content": _BODIES}},
    )
    async def detect_objects(request: Request, query: Annotated[DetectQuery, Query()]) -> Response:
        """Finds the objects in one image, and returns their oriented boxes."""
        batcher = batchers.get(query.model or next(iter(batchers)))
        if batcher is None:
            raise HTTPException(
                404, f"model: {query.model!r} is not served; use {', '.join(batchers)}"
            )
        check_options(query, batcher.runtime.card)
        with admission.place(), tempfile.TemporaryDirectory(dir=uploads) as scratch:
            folder = Path(scratch)
            source = Source(
                folder / "upload",
                "the upload",
                trusted=False,
                max_pixels=settings.max_pixels,
                scratch=folder,
            )
            await receive_image(request, source.path, settings.max_upload_bytes)
            answer = await _detect_while_connected(request, source, batcher, query, searching)
        return StreamingResponse(geojson.write_geojson(answer), media_type=geojson.MEDIA_TYPE)

    return router


async def _detect_while_connected(
    request: Request,
    source: Source,
    batcher: Batcher,
    options: DetectOptions,
    limiter: CapacityLimiter,
) -> Answer:
    gone = threading.Event()

    def stop_if_gone(done: int, total: int) -> None:
        if gone.is_set():
            raise ClientDisconnect

    async def watch() -> None:
        # The body has been read, so the only message left is the disconnection.
        await request.receive()
        gone.set()

    watcher = asyncio.create_task(watch())
    try:
        return await to_thread.run_sync(
            detect, source, batcher, options, stop_if_gone, limiter=limiter
        )
    finally:
        watcher.cancel()
