"""Loads and warms the models, then listens."""

import logging
import os
import signal
import sys
from contextlib import ExitStack

import numpy as np
import uvicorn

from skewbox.export.backends import load_runtime
from skewbox.model.errors import DeviceLostError, ModelError
from skewbox.model.nms import rotated_nms
from skewbox.service.api.access import check_exposure
from skewbox.service.api.app import create_app
from skewbox.service.api.uploads import upload_folder
from skewbox.service.scene.batcher import Batcher
from skewbox.service.settings import Settings

_log = logging.getLogger(__name__)


def serve(settings: Settings) -> None:
    check_exposure(settings)
    with ExitStack() as stack:
        batchers: dict[str, Batcher] = {}
        for folder in settings.models:
            runtime = load_runtime(
                folder, settings.engine_cache, settings.backend, settings.precision
            )
            if runtime.card.name in batchers:
                raise ModelError(
                    f"two models are named {runtime.card.name}; rename one in its card"
                )
            batchers[runtime.card.name] = stack.enter_context(Batcher(runtime, _exit_for_restart))
            _log.info(
                "Serving %s on %s in %s", runtime.card.name, runtime.backend, runtime.precision
            )
        app = create_app(settings, batchers, stack.enter_context(upload_folder(settings.data_dir)))
        for batcher in batchers.values():
            _warm(batcher)
        # Uvicorn raises SIGTERM again once it has finished, which must still unwind this stack.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        uvicorn.run(app, host=settings.host, port=settings.port)


def _exit_for_restart(error: DeviceLostError) -> None:
    """A tidy shutdown could hang on the GPU, and staying up would only look healthy."""
    _log.critical("Exiting, since %s", error)
    os._exit(70)


def _warm(batcher: Batcher) -> None:
    """Spares the first request the wait for buffers and for numba's compiler."""
    side = max(batcher.runtime.card.tile_sides)
    tile = np.zeros((side, side, 3), np.uint8)
    for future in [batcher.submit(tile) for _ in range(batcher.runtime.streams)]:
        future.result()
    rotated_nms(np.ones((2, 5)), np.ones(2), np.zeros(2, np.int64), max_iou=0.5)
