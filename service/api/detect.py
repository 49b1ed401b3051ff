"""`POST /detect`."""

import asyncio
import ctypes
import platform
import tempfile
import time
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

from skewbox.service.api.responses import (
    PROBLEMS,
    DetectionQuery,
    FileStream,
    choose_batcher,
    file_headers,
)
from skewbox.service.api.uploads import receive
from skewbox.service.core.limits import (
    AdmissionControl,
    AdmittedRequest,
    Quota,
    QuotaShare,
    naming_a_full_disk,
)
from skewbox.service.core.settings import Settings
from skewbox.service.inference.batcher import Batcher
from skewbox.service.inference.pipeline import detect
from skewbox.service.inference.results import SceneResult
from skewbox.service.io.sources import requested_source
from skewbox.service.writers import FORMATS, write_result

# The next request has to take the memory back, which costs a tenth of a 4096² scene's time.
_SECONDS_BETWEEN = 10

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


class Trimmer:
    def __init__(self) -> None:
        self._trim = ctypes.CDLL(None).malloc_trim if platform.libc_ver()[0] == "glibc" else None
        self._next = 0.0

    def trim_soon(self) -> None:
        """Returns freed memory in the background. Call it from the event loop."""
        if self._trim is not None and time.monotonic() >= self._next:
            self._next = time.monotonic() + _SECONDS_BETWEEN
            asyncio.get_running_loop().run_in_executor(None, self._trim, ctypes.c_size_t(0))


class DetectQuery(DetectionQuery):
    url: str | None = Field(
        None, description="A path or URL inside SKEWBOX_INPUT_ROOTS, instead of an upload"
    )


def detect_router(
    settings: Settings,
    batchers: Mapping[str, Batcher],
    uploads: Path,
    quota: Quota,
    admission: AdmissionControl,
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
            resources.enter_context(admission.place())
            share = resources.enter_context(QuotaShare(quota))
            admitted = AdmittedRequest(admission, share, settings.max_request_seconds, stopwatch)
            folder = await to_thread.run_sync(_temporary_folder, uploads, resources)
            with stopwatch.stage("upload"):
                images = int(not query.url)
                upload = await receive(request, folder, settings, share, max_images=images)
            if query.url:
                named = await to_thread.run_sync(
                    requested_source, query.url, settings.input_roots, settings.limits
                )
                source = replace(named, scratch=folder)
            else:
                (source,) = upload.sources

            def run() -> SceneResult:
                options = query.options(upload.aoi)
                with admitted.running():
                    return detect(source, batcher, options, stopwatch=stopwatch)

            result = await _while_connected(request, run, admitted, threads)
            kind = FORMATS[query.format]
            headers = file_headers(
                kind.media_type,
                PurePosixPath(source.name).stem + kind.suffix,
                None if kind.holds_metadata else result.metadata.warnings,
            )
            write = partial(write_result, result, query.format, folder)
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
    request: Request,
    run: Callable[[], SceneResult],
    admitted: AdmittedRequest,
    threads: CapacityLimiter,
) -> SceneResult:
    async def watch() -> None:
        # The body has been read, so the only message left is the disconnection.
        await request.receive()
        admitted.abandoned = True

    watcher = asyncio.create_task(watch())
    running = asyncio.create_task(to_thread.run_sync(run, limiter=threads))
    try:
        return await asyncio.shield(running)
    except asyncio.CancelledError:
        # A thread cannot be cancelled, only asked to stop.
        admitted.abandoned = True
        await asyncio.gather(running, return_exceptions=True)
        raise
    finally:
        watcher.cancel()
