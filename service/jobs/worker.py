"""A Dask worker that holds one model, under a nanny that starts it again if it dies."""

import asyncio
import logging
import signal
from contextlib import suppress
from pathlib import Path
from typing import Any

import dask
from distributed import Nanny, Worker
from distributed.comm import get_address_host
from distributed.comm.core import FatalCommClosedError
from tornado.ioloop import PeriodicCallback

from skewbox.model.card import model_digest
from skewbox.model.errors import BackendError, SkewboxError
from skewbox.service.api.access import is_loopback
from skewbox.service.jobs.cluster import security_for
from skewbox.service.jobs.gpus import own_gpu
from skewbox.service.jobs.task import resource_for
from skewbox.service.scene.errors import OptionError
from skewbox.service.settings import Settings

_CONFIGURATION = {
    # Dask would serve these to anyone, without TLS.
    "distributed.worker.http.routes": [],
    "distributed.worker.profile.enabled": False,
    "distributed.worker.daemon": False,
    # Its default has the allocator hand back every tile's memory.
    "distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": None,
}

_log = logging.getLogger(__name__)


class ModelWorker(Worker):
    """Loads the model before it joins, so that the scheduler knows what it offers."""

    def __init__(self, *arguments: Any, settings: Settings, **options: Any) -> None:
        from skewbox.export.backends import load_runtime
        from skewbox.service.jobs.models import exit_for_restart
        from skewbox.service.jobs.searcher import Searcher
        from skewbox.service.scene.batcher import Batcher

        folder = settings.models[0]
        _quieten()
        runtime = load_runtime(folder, settings.engine_cache, settings.backend, settings.precision)
        # One more than the model takes, so that the next task's pixels are read meanwhile.
        threads = max(3, runtime.streams + 1)
        resources = {
            resource_for(model_digest(folder), runtime.precision): threads,
            f"runs {runtime.backend} {runtime.card.name}": 1,
        }
        options.update(nthreads=threads, resources=resources)
        super().__init__(*arguments, **options)
        batcher = Batcher(runtime, exit_for_restart).__enter__()
        self.searcher = Searcher(batcher, settings.input_roots, Path(self.local_directory), threads)
        self.periodic_callbacks["readers"] = PeriodicCallback(self.searcher.tidy, 5000)


def work(settings: Settings, host: str | None, port: int | None) -> None:
    """Until it is told to stop. It waits for a scheduler that is not there yet, or has gone."""
    address, security = settings.scheduler or "", security_for(settings, "worker")
    private = is_loopback(get_address_host(address)) and is_loopback(host or "localhost")
    if not (security.require_encryption or private or settings.allow_plain_tcp):
        raise OptionError(
            "over tcp://, anyone who can reach this worker can run code on it; use tls://, or set "
            "SKEWBOX_ALLOW_PLAIN_TCP=true on a network that you trust"
        )
    model_digest(settings.models[0])
    dask.config.set(_CONFIGURATION)
    _quieten()
    folder = settings.data_dir / "workers"
    options = {
        "security": security,
        "host": host,
        "worker_port": port,
        "dashboard_address": "127.0.0.1:0",
        "worker_class": ModelWorker,
        "settings": settings,
        # Dask can spill none of a model's memory, and would only pause the worker for good.
        "memory_limit": 0,
        "local_directory": str(folder),
    }
    with own_gpu(folder), suppress(asyncio.CancelledError):
        asyncio.run(_keep_working(address, options))


async def _keep_working(address: str, options: dict[str, Any]) -> None:
    task = asyncio.current_task()
    assert task
    signal.signal(signal.SIGTERM, lambda *_: task.get_loop().call_soon_threadsafe(task.cancel))
    while True:
        nanny = Nanny(address, **options)
        try:
            await nanny
            _log.info("Working for %s as %s", address, nanny.worker_address)
            await nanny.finished()
        except (OSError, RuntimeError) as error:
            _judge(address, error)
        finally:
            await nanny.close()
        await asyncio.sleep(1)


def _judge(address: str, error: BaseException) -> None:
    """Raises whatever waiting will not cure."""
    causes = [error]
    while cause := causes[-1].__cause__:
        causes.append(cause)
    for cause in causes:
        if isinstance(cause, SkewboxError):
            raise cause from None
        if isinstance(cause, FatalCommClosedError):
            raise BackendError(
                f"TLS with {address} failed; check that one authority signed both certificates"
            ) from None
    _log.warning("Waiting for the scheduler at %s: %s", address, causes[-1])


def _quieten() -> None:
    """The command itself names a failure to load the model, in one line."""
    nanny = logging.getLogger("distributed.nanny")
    nanny.setLevel(logging.WARNING)
    nanny.addFilter(lambda line: not (line.exc_info and isinstance(line.exc_info[1], SkewboxError)))
