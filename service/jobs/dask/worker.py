"""A Dask worker that holds one model, under a nanny that starts it again if it dies."""

import asyncio
import logging
import os
import pickle
import shutil
import signal
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from typing import Any

import dask
from distributed import Nanny, Worker
from distributed.comm import get_address_host
from distributed.comm.core import FatalCommClosedError
from filelock import FileLock, Timeout
from tornado.ioloop import PeriodicCallback

from skewbox.model.errors import BackendError, SkewboxError
from skewbox.model.store.card import model_digest
from skewbox.service.core.addresses import confine, is_loopback, is_url
from skewbox.service.core.errors import (
    TRANSIENT,
    ChangedError,
    ForbiddenError,
    MissingError,
    OptionError,
)
from skewbox.service.core.settings import Settings
from skewbox.service.inference.batcher import Batcher, exit_for_restart
from skewbox.service.inference.blocks import BlockRunner
from skewbox.service.inference.options import DetectOptions
from skewbox.service.inference.plan import Plan, open_plan
from skewbox.service.io.gdal import HandleThread, limit_block_cache
from skewbox.service.io.sources import Source
from skewbox.service.jobs.dask.client import security_for
from skewbox.service.jobs.dask.task import Reply, Task, resource_for

_IDLE_SECONDS = 20

_log = logging.getLogger(__name__)

_CONFIGURATION = {
    # Dask would serve these to anyone, without TLS.
    "distributed.worker.http.routes": [],
    "distributed.worker.profile.enabled": False,
    "distributed.worker.daemon": False,
    # Its default has the allocator hand back every tile's memory.
    "distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": None,
}


@contextmanager
def own_gpu(folder: Path) -> Iterator[None]:
    """Gives this worker a GPU of its own by CUDA_VISIBLE_DEVICES, unless the user has set that.

    Once all are taken, they are shared.
    """
    gpus, tool = [], shutil.which("nvidia-smi")
    if tool and "CUDA_VISIBLE_DEVICES" not in os.environ:
        command = [tool, "--query-gpu=uuid", "--format=csv,noheader"]
        listed = subprocess.run(command, capture_output=True, text=True).stdout.split()
        gpus = [name for name in listed if name.startswith("GPU-")]
    with ExitStack() as held:
        for place, gpu in enumerate(cycle(gpus if len(gpus) > 1 else [])):
            with suppress(Timeout):
                held.enter_context(FileLock(folder / f"{gpu}-{place}.lock", blocking=False))
                os.environ["CUDA_VISIBLE_DEVICES"] = gpu
                break
        yield


class _PlanThread(HandleThread[tuple[Plan, BlockRunner]]):
    """The thread of an open plan, and when it last finished a task."""

    def __init__(self, key: tuple[bytes, str]) -> None:
        super().__init__("plan")
        self.key, self.used = key, time.monotonic()

    def run(self, task: Task, source: Source, batcher: Batcher) -> list[bytes]:
        @contextmanager
        def opened() -> Iterator[tuple[Plan, BlockRunner]]:
            options = DetectOptions.model_validate_json(task.options)
            with open_plan(source, batcher.runtime.card, options) as plan:
                if plan.fingerprint != task.fingerprint:
                    raise ChangedError(
                        f"{source.name} is not the file that the server sees, or has changed; "
                        "share one copy, and run one release of skewbox on all hosts"
                    )
                yield plan, BlockRunner(plan, batcher)

        def work(handle: tuple[Plan, BlockRunner]) -> tuple[list[bytes], bool]:
            plan, runner = handle
            results = [result.to_bytes() for result in runner.blocks(task.blocks)]
            plan.scene.files.check_unchanged()
            return results, len(task.blocks) == len(plan.blocks)

        results, is_whole = self.submit(self.key, opened, work).result()
        if is_whole:
            self.release()
        return results


class TaskRunner:
    """Runs a worker's tasks. It keeps plans open, since opening a large PNG decodes it."""

    def __init__(self, batcher: Batcher, roots: list[str], scratch: Path, kept: int) -> None:
        """The worker's own `roots`, if it has any, narrow the server's."""
        self._batcher, self._roots, self._scratch, self._kept = batcher, roots, scratch, kept
        self._idle: list[_PlanThread] = []
        self._lock = threading.Lock()

    def run(self, task: Task, worker: str) -> Reply:
        source: Source = pickle.loads(task.source)
        reader = self._take((task.source, task.fingerprint))
        try:
            results = reader.run(task, self._confined(source), self._batcher)
        except Exception as error:  # noqa: BLE001 - the coordinator decides what follows.
            reader.close(wait=False)
            return _failure(worker, source, error)
        reader.used = time.monotonic()
        with self._lock:
            self._idle.append(reader)
        self.tidy()
        return Reply(worker, results)

    def tidy(self) -> None:
        with self._lock:
            idle, stale = self._idle, time.monotonic() - _IDLE_SECONDS
            while idle and (len(idle) > self._kept or idle[0].used < stale):
                idle.pop(0).close(wait=False)

    def _take(self, key: tuple[bytes, str]) -> _PlanThread:
        with self._lock:
            for reader in reversed(self._idle):
                if reader.key == key:
                    self._idle.remove(reader)
                    return reader
        return _PlanThread(key)

    def _confined(self, source: Source) -> Source:
        roots = list(source.roots)
        if self._roots:
            roots = _inside(roots, self._roots) + _inside(self._roots, roots)
        confine(source.path, roots, source.name)
        return replace(source, kind="requested", roots=tuple(roots), scratch=self._scratch)


def _inside(candidates: list[str], roots: list[str]) -> list[str]:
    kept = []
    for root in candidates:
        with suppress(ForbiddenError):
            confine(root if is_url(root) else Path(root), roots, root)
            kept.append(root)
    return kept


def _failure(worker: str, source: Source, error: Exception) -> Reply:
    if isinstance(error, MissingError | ForbiddenError):
        remedy = "give it the same path, input roots and access as the server"
        return Reply(worker, [], "unseen", f"cannot see {source.name} ({error}); {remedy}")
    reason = str(error)
    if not isinstance(error, SkewboxError):
        _log.error("Searching %s failed", source.name, exc_info=error)
        reason = f"{source.name} failed ({type(error).__name__}); that worker's log has the cause"
    return Reply(worker, [], "passing" if isinstance(error, TRANSIENT) else "final", reason)


class ModelWorker(Worker):
    """Loads the model before it joins, so that the scheduler knows what it offers."""

    def __init__(self, *arguments: Any, settings: Settings, **options: Any) -> None:
        from skewbox.export.selection import load_runtime

        folder = settings.models[0]
        limit_block_cache()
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
        self.task_runner = TaskRunner(
            batcher, settings.input_roots, Path(self.local_directory), threads
        )
        self.periodic_callbacks["readers"] = PeriodicCallback(self.task_runner.tidy, 5000)


def work(settings: Settings, host: str | None, port: int | None) -> None:
    """Runs a worker until it is told to stop, and waits for a scheduler that is away."""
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
