"""`POST /detect`."""

import asyncio
import tempfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Annotated, Any

from anyio import CancelScope, CapacityLimiter, to_thread
from fastapi import APIRouter, Query, Request
from fastapi.responses import Response
from pydantic import Field

from skewbox.service.api.answers import (
    PROBLEMS,
    FileStream,
    SearchQuery,
    choose_batcher,
    file_headers,
)
from skewbox.service.api.memory import Trimmer
from skewbox.service.api.quota import Quota, Share
from skewbox.service.api.turns import Traffic, Turn
from skewbox.service.api.uploads import receive
from skewbox.service.scene.batcher import Batcher
from skewbox.service.scene.formats import FORMATS, write_answer
from skewbox.service.scene.pipeline import Answer, detect
from skewbox.service.scene.sources.supervision import naming_a_full_disk
from skewbox.service.settings import Settings

_BINARY = {"type": "string", "format": "binary"}
_FIELDS = {
    "image": _BINARY,
    "sidecar": {
        "type": "array",
        "items": _BINARY,
        "description": "World, .prj, RPB or .aux.xml files, named after the image",
    },
    "aoi": {"type": "string", "description": "GeoJSON polygons to search"},
}
_BODIES = {
    "multipart/form-data": {"schema": {"type": "object", "properties": _FIELDS}},
    "application/octet-stream": {"schema": _BINARY},
}
_RESPONSES: dict[int | str, dict[str, Any]] = {
    200: {
        "description": "The objects, best score first",
        "content": {known.media_type: {} for known in FORMATS.values()},
    },
    **PROBLEMS,
}


class DetectQuery(SearchQuery):
    url: str | None = Field(
        None, description="A path or URL inside SKEWBOX_INPUT_ROOTS, instead of an upload"
    )


def detect_router(
    settings: Settings,
    batchers: Mapping[str, Batcher],
    uploads: Path,
    quota: Quota,
    traffic: Traffic,
) -> APIRouter:
    router, memory = APIRouter(), Trimmer()
    # Searches have threads of their own, so that they never hold up uploads and responses.
    threads = CapacityLimiter(settings.max_requests)

    @router.post(
        "/detect",
        response_class=Response,
        responses=_RESPONSES,
        openapi_extra={"requestBody": {"content": _BODIES}},
    )
    async def detect_objects(request: Request, query: Annotated[DetectQuery, Query()]) -> Response:
        """Finds the objects in one image, and returns their oriented boxes."""
        batcher = await to_thread.run_sync(choose_batcher, query, batchers)
        resources, stopwatch = ExitStack(), request.state.stopwatch
        try:
            resources.enter_context(traffic.place())
            share = resources.enter_context(Share(quota))
            turn = Turn(traffic, share, settings.max_request_seconds, stopwatch)
            folder = await to_thread.run_sync(_temporary_folder, uploads, resources)
            with stopwatch.stage("upload"):
                images = int(not query.url)
                upload = await receive(request, folder, settings, share, max_images=images)
            if query.url:
                named = await to_thread.run_sync(settings.source, query.url)
                source = replace(named, scratch=folder)
            else:
                (source,) = upload.sources

            def search() -> Answer:
                options = query.options(upload.aoi)
                with turn.taken():
                    return detect(source, batcher, options, turn.on_progress, stopwatch)

            answer = await _while_connected(request, search, turn, threads)
            kind = FORMATS[query.format]
            headers = file_headers(
                kind.media_type,
                PurePosixPath(source.name).stem + kind.suffix,
                None if kind.holds_metadata else answer.metadata.warnings,
            )
            write = partial(write_answer, answer, query.format, folder)
            return FileStream(write, headers, resources.pop_all())
        except BaseException:
            with CancelScope(shield=True):
                await to_thread.run_sync(resources.close)
            raise
        finally:
            memory.trim_soon()

    return router


def _temporary_folder(parent: Path, resources: ExitStack) -> Path:
    with naming_a_full_disk():
        return Path(resources.enter_context(tempfile.TemporaryDirectory(dir=parent)))


async def _while_connected(
    request: Request, search: Callable[[], Answer], turn: Turn, threads: CapacityLimiter
) -> Answer:
    async def watch() -> None:
        # The body has been read, so the only message left is the disconnection.
        await request.receive()
        turn.abandoned = True

    watcher = asyncio.create_task(watch())
    searching = asyncio.create_task(to_thread.run_sync(search, limiter=threads))
    try:
        return await asyncio.shield(searching)
    except asyncio.CancelledError:
        # A thread cannot be cancelled, only asked to stop.
        turn.abandoned = True
        await asyncio.gather(searching, return_exceptions=True)
        raise
    finally:
        watcher.cancel()
