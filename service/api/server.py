"""Loads and warms the models, then listens."""

import logging
import signal
import sys
from contextlib import ExitStack

import numpy as np
import uvicorn

from skewbox.export.backends import load_runtime
from skewbox.model.card import model_digest
from skewbox.model.errors import ModelError
from skewbox.model.nms import rotated_nms
from skewbox.service.api.access import check_exposure
from skewbox.service.api.app import create_app
from skewbox.service.api.uploads import upload_folder
from skewbox.service.jobs.models import Models, Served, exit_for_restart
from skewbox.service.jobs.runner import Runner
from skewbox.service.jobs.store import Store
from skewbox.service.scene.batcher import Batcher
from skewbox.service.settings import Settings

_log = logging.getLogger(__name__)


def serve(settings: Settings) -> None:
    check_exposure(settings)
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
        runner = Runner(Store(settings), Models(settings, served), uploads, alone=alone)
        app = create_app(settings, runner, uploads)
        # Uvicorn raises SIGTERM again once it has finished, which must still unwind this stack.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        stack.enter_context(runner)
        uvicorn.run(app, host=settings.host, port=settings.port)


def _warm(batcher: Batcher) -> None:
    """Spares the first request the wait for buffers and for numba's compiler."""
    side = max(batcher.runtime.card.tile_sides)
    tile = np.zeros((side, side, 3), np.uint8)
    for future in [batcher.submit(tile) for _ in range(batcher.runtime.streams)]:
        future.result()
    rotated_nms(np.ones((2, 5)), np.ones(2), np.zeros(2, np.int64), max_iou=0.5)
