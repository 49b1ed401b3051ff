"""Loads and warms the models, then listens."""

import asyncio
import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress

import numpy as np
import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from skewbox.export.selection import load_runtime
from skewbox.export.validation import generated_tiles
from skewbox.model.errors import ModelError
from skewbox.model.store.card import model_digest
from skewbox.model.structures.nms import rotated_nms
from skewbox.service.api.app import create_app
from skewbox.service.api.middleware import check_exposure
from skewbox.service.api.uploads import upload_folder
from skewbox.service.core.errors import OptionError
from skewbox.service.core.logs import configure_logs
from skewbox.service.core.settings import Settings
from skewbox.service.inference.batcher import Batcher, exit_for_restart
from skewbox.service.inference.blocks import reduce_pixels
from skewbox.service.inference.tiling import Rectangle
from skewbox.service.io.gdal import limit_block_cache
from skewbox.service.jobs.scheduler import Models, Scheduler, Served
from skewbox.service.jobs.store import JobStore

# What may follow SKEWBOX_SHUTDOWN_SECONDS, before the process leaves without tidying up.
_SECONDS_TO_TIDY = 10

_PATCH = 256

_log = logging.getLogger(__name__)


def _protocol_with_header_timeout(seconds: float) -> type[asyncio.Protocol]:
    class Protocol(HttpToolsProtocol):
        """Closes a connection whose request has not finished its headers in time."""

        _timer: asyncio.TimerHandle

        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            self._timer = self.loop.call_later(seconds, transport.close)

        def on_message_begin(self) -> None:
            super().on_message_begin()
            self._timer.cancel()
            self._timer = self.loop.call_later(seconds, self.transport.close)

        def on_headers_complete(self) -> None:
            self._timer.cancel()
            super().on_headers_complete()

        def connection_lost(self, exc: Exception | None) -> None:
            self._timer.cancel()
            super().connection_lost(exc)

    return Protocol


class _Server(uvicorn.Server):
    """Stops the jobs as soon as it stops listening, which leaves the model to the requests."""

    def __init__(self, app: ASGIApp, settings: Settings, stop_jobs: Callable[[], None]) -> None:
        config = uvicorn.Config(
            app,
            host=settings.host,
            port=settings.port,
            http=_protocol_with_header_timeout(settings.max_stall_seconds),
            ws="none",
            log_config=None,
            access_log=False,
            timeout_graceful_shutdown=settings.shutdown_seconds,
        )
        super().__init__(config)
        self._stop_jobs, self._seconds = stop_jobs, settings.shutdown_seconds + _SECONDS_TO_TIDY

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        try:
            await super().startup(sockets)
        except SystemExit as error:
            if not isinstance(cause := error.__context__, OSError):
                raise
            raise OptionError(
                f"cannot listen: {cause.strerror}; choose another --port or --host"
            ) from None

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        deadline = threading.Timer(self._seconds, _leave)
        deadline.daemon = True
        deadline.start()
        await asyncio.gather(super().shutdown(sockets), asyncio.to_thread(self._stop_jobs))
        # Uvicorn does not wait for the requests that it cancels, which have yet to answer.
        if requests := set(self.server_state.tasks):
            for request in requests:
                if not request.cancelling():
                    request.cancel()
            await asyncio.wait(requests)


def _leave() -> None:
    _log.error("Exiting without waiting for a thread that is stuck")
    os._exit(1)


def run_server(settings: Settings) -> None:
    check_exposure(settings)
    configure_logs(settings)
    limit_block_cache()
    # Uvicorn raises SIGTERM again once it has finished, which must still unwind the stack.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with ExitStack() as stack:
        served: dict[str, Served] = {}
        for folder in settings.models:
            runtime = load_runtime(
                folder, settings.engine_cache, settings.backend, settings.precision
            )
            if runtime.card.name in served:
                raise ModelError(
                    f"two models are named {runtime.card.name}; rename one in its card"
                )
            batcher = stack.enter_context(Batcher(runtime, exit_for_restart))
            served[runtime.card.name] = Served(folder.absolute(), model_digest(folder), batcher)
            _log.info(
                "Serving %s on %s in %s", runtime.card.name, runtime.backend, runtime.precision
            )
            _warm(batcher)
        uploads = stack.enter_context(upload_folder(settings.data_dir))
        # Each live server has a folder there.
        alone = sum(path.is_dir() for path in uploads.parent.iterdir()) == 1
        scheduler = Scheduler(JobStore(settings), Models(settings, served), uploads, alone=alone)
        app = create_app(settings, scheduler, uploads)
        jobs = stack.enter_context(ExitStack())
        jobs.enter_context(scheduler)
        with suppress(KeyboardInterrupt):
            _Server(app, settings, jobs.close).run()


def _warm(batcher: Batcher) -> None:
    """Spares the first request the wait for buffers and for numba's compiler."""
    side = max(batcher.runtime.card.tile_sides)
    tile = np.zeros((side, side, 3), np.uint8)
    # Something for the second stage to refine.
    tile[:_PATCH, :_PATCH] = generated_tiles(1, _PATCH, _PATCH)[0, :side, :side]
    reduce_pixels(tile, Rectangle(0, 0, side, side))
    for future in [batcher.submit(tile) for _ in range(batcher.runtime.streams)]:
        future.result()
    rotated_nms(np.ones((2, 5)), np.ones(2), np.zeros(2, np.int64), max_iou=0.5)
