"""A worker's side of a task. It keeps plans open, since opening a large PNG decodes it."""

import logging
import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from skewbox.model.errors import SkewboxError
from skewbox.service.jobs.errors import PASSING
from skewbox.service.jobs.scoring import stamp_of
from skewbox.service.jobs.task import Reply, Task
from skewbox.service.scene.batcher import Batcher
from skewbox.service.scene.errors import (
    ChangedError,
    ForbiddenError,
    MissingError,
)
from skewbox.service.scene.options import DetectOptions
from skewbox.service.scene.plan import Plan, open_plan
from skewbox.service.scene.search import Search
from skewbox.service.scene.sources.roots import confine
from skewbox.service.scene.sources.source import Source, is_url

_IDLE_SECONDS = 20

_log = logging.getLogger(__name__)


class _Reader:
    """An open plan, and the one thread that may use it."""

    def __init__(self, key: tuple[bytes, str]) -> None:
        self.key, self.used, self.thread = key, time.monotonic(), ThreadPoolExecutor(1)
        self._stack = ExitStack()
        self._opened: tuple[Plan, Search] | None = None

    def search(self, task: Task, source: Source, batcher: Batcher) -> list[bytes]:
        if self._opened is None:
            options = DetectOptions.model_validate_json(task.options)
            plan = self._stack.enter_context(open_plan(source, batcher.runtime.card, options))
            if stamp_of(plan) != task.stamp:
                raise ChangedError(
                    f"{source.name} is not the file that the server sees, or has changed; share "
                    "one copy, and run one release of skewbox on all hosts"
                )
            self._opened = plan, Search(plan, batcher)
        plan, search = self._opened
        # The plan's context turns a failure of GDAL's into a message.
        with ExitStack() as on_failure:
            on_failure.push(self._stack)
            results = [result.to_bytes() for result in search.blocks(task.blocks)]
            plan.view.scene.files.check_unchanged()
            on_failure.pop_all()
        if len(task.blocks) == len(plan.blocks):
            self._close()
        return results

    def close(self) -> None:
        self.thread.submit(self._close)
        self.thread.shutdown(wait=False)

    def _close(self) -> None:
        self._opened = None
        with suppress(SkewboxError):
            self._stack.close()


class Searcher:
    def __init__(self, batcher: Batcher, roots: list[str], scratch: Path, kept: int) -> None:
        """The worker's own `roots`, if it has any, narrow the server's."""
        self._batcher, self._roots, self._scratch, self._kept = batcher, roots, scratch, kept
        self._idle: list[_Reader] = []
        self._lock = threading.Lock()

    def search(self, task: Task, worker: str) -> Reply:
        source: Source = pickle.loads(task.source)
        reader = self._take((task.source, task.stamp))
        try:
            work = reader.thread.submit(reader.search, task, self._confined(source), self._batcher)
            results = work.result()
        except Exception as error:  # noqa: BLE001 - the coordinator decides what follows.
            reader.close()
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
                idle.pop(0).close()

    def _take(self, key: tuple[bytes, str]) -> _Reader:
        with self._lock:
            for reader in reversed(self._idle):
                if reader.key == key:
                    self._idle.remove(reader)
                    return reader
        return _Reader(key)

    def _confined(self, source: Source) -> Source:
        roots = list(source.roots)
        if self._roots:
            roots = _inside(roots, self._roots) + _inside(self._roots, roots)
        confine(source.path, roots, source.name)
        return replace(source, trusted=False, roots=tuple(roots), scratch=self._scratch)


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
    return Reply(worker, [], "passing" if isinstance(error, PASSING) else "final", reason)
