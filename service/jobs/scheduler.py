"""Schedules unfinished jobs, oldest first and a few at a time, each on its own model."""

import logging
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Self

from filelock import Timeout

from skewbox.export.selection import load_runtime
from skewbox.model.errors import BackendError, ModelError
from skewbox.model.store.card import BUNDLED_MODEL, model_digest, read_card
from skewbox.service.core.logs import logging_about
from skewbox.service.core.settings import Settings
from skewbox.service.inference.batcher import Batcher, TileQueue, exit_for_restart
from skewbox.service.inference.pipeline import Executor, LocalExecutor
from skewbox.service.jobs.execution import JobExecution
from skewbox.service.jobs.records import JobSpec, State
from skewbox.service.jobs.store import JobStore

if TYPE_CHECKING:
    from skewbox.service.jobs.dask.client import Cluster


_log = logging.getLogger(__name__)

# So that a short job does not wait for a long one. Paused jobs count only towards the second.
_MAX_WORKING, _MAX_HELD = 4, 16
_SECONDS_BETWEEN_LOOKS = 1
_SECONDS_AFTER_A_FAULT = 10


@dataclass(frozen=True)
class Served:
    folder: Path
    digest: str
    batcher: Batcher


def _is_unchanged(spec: JobSpec) -> bool:
    try:
        return model_digest(Path(spec.model_folder)) == spec.model_digest
    except (ModelError, OSError):
        return False


class Models:
    def __init__(self, settings: Settings, served: Mapping[str, Served]) -> None:
        """Takes the `served` models by name, with the default first."""
        self._settings, self.served = settings, served

    def serving(self, spec: JobSpec) -> Served | None:
        return next((s for s in self.served.values() if s.digest == spec.model_digest), None)

    def folder(self, spec: JobSpec) -> Path:
        if served := self.serving(spec):
            return served.folder
        if _is_unchanged(spec):
            return Path(spec.model_folder)
        raise ModelError(
            f"the model {spec.model} has changed or gone since the job began; submit the "
            "unfinished inputs again"
        )

    def upgraded(self, spec: JobSpec) -> JobSpec:
        """Moves a job whose bundled model an upgrade has replaced to the model of its name."""
        was_bundled = Path(spec.model_folder).name == BUNDLED_MODEL.name
        if not was_bundled or self.serving(spec) or _is_unchanged(spec):
            return spec
        folder = self.served[spec.model].folder if spec.model in self.served else BUNDLED_MODEL
        return spec.model_copy(
            update={"model_folder": str(folder), "model_digest": model_digest(folder)}
        )

    @contextmanager
    def batcher(self, spec: JobSpec, precision: str | None) -> Iterator[TileQueue]:
        """The server's own if it will do, and otherwise one for this job alone."""
        served, settings = self.serving(spec), self._settings
        if served and precision in (None, served.batcher.runtime.precision):
            yield served.batcher.background
            return
        try:
            runtime = load_runtime(
                self.folder(spec), settings.engine_cache, settings.backend, precision or "auto"
            )
        except BackendError as error:
            raise ModelError(
                f"the job began with the model {spec.model} in {precision} precision, and {error}"
            ) from None
        with Batcher(runtime, exit_for_restart) as batcher:
            yield batcher


class Scheduler:
    """Runs jobs while it is entered as a context.

    `alone` is if no other server shares the store.
    """

    def __init__(
        self, store: JobStore, models: Models, scratch: Path, *, alone: bool = True
    ) -> None:
        self.store, self.models, self._scratch = store, models, scratch
        # Nobody else will take these, even if they were made for other settings.
        self._inherited = set(store.ids() if alone else ())
        self._runs: dict[str, tuple[JobExecution, threading.Thread]] = {}
        self._not_before: dict[str, float] = {}
        self._wake, self._open, self._stack = threading.Event(), True, ExitStack()
        self._thread = threading.Thread(target=self._watch, name="jobs", daemon=True)
        self._cluster: Cluster | None = None

    def __enter__(self) -> Self:
        if self.store.settings.scheduler:
            from skewbox.service.jobs.dask.client import Cluster

            self._cluster = self._stack.enter_context(Cluster(self.store.settings))
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._open = False
        self.wake()
        self._thread.join()
        for run, _ in self._runs.values():
            run.stop()
        for _, thread in self._runs.values():
            if thread.ident is None:
                thread.start()
            thread.join(15)
        self._stack.close()

    def wake(self) -> None:
        self._wake.set()

    def _watch(self) -> None:
        while self._open:
            self._wake.clear()
            try:
                self._look()
            except Exception:  # noqa: BLE001 - it is logged, and this thread must go on.
                _log.exception("Looking for jobs failed")
            self._wake.wait(_SECONDS_BETWEEN_LOOKS)

    def _look(self) -> None:
        runs = self._runs
        for job, (_, thread) in list(runs.items()):
            if thread.ident is not None and not thread.is_alive():
                del runs[job]
        states = self.store.states()
        self.store.sweep(states)
        for job in (job for job in states if not states[job].finished and job not in runs):
            working = [j for j in runs if j in states and not states[j].finished]
            working = [j for j in working if j not in self.store.blocked_reasons]
            if len(working) >= _MAX_WORKING or len(runs) >= _MAX_HELD:
                break
            if time.monotonic() >= self._not_before.get(job, 0):
                self._claim(job)
        for _, thread in sorted(runs.values(), key=lambda held: not held[0].isolating):
            is_isolating = any(run.isolating and other.is_alive() for run, other in runs.values())
            if thread.ident is None and not is_isolating:
                thread.start()

    def _claim(self, job: str) -> None:
        try:
            with self.store.open(job) as database:
                spec = database.spec()
            if job in self._inherited or self._suits(spec):
                run = JobExecution(self.store, job, self._scratch)
                self._runs[job] = (
                    run,
                    threading.Thread(target=self._run, args=(job, run), daemon=True),
                )
                return
        except Timeout:
            return
        except Exception:  # noqa: BLE001 - it is logged.
            self._log_fault(job)
        self._not_before[job] = time.monotonic() + _SECONDS_AFTER_A_FAULT

    def _suits(self, spec: JobSpec) -> bool:
        """Says whether this server can run a job, which may be another's on this data folder."""
        sees = spec.uploaded or set(spec.roots) <= set(self.store.settings.input_roots)
        return sees and self.models.serving(spec) is not None

    def _run(self, job: str, run: JobExecution) -> None:
        try:
            with logging_about(job=job):
                run.run(self._executor, self.models.upgraded)
        except Exception:  # noqa: BLE001 - it is logged, and the job is taken up again.
            self._log_fault(job)
            self._not_before[job] = time.monotonic() + _SECONDS_AFTER_A_FAULT
        self.wake()

    def _log_fault(self, job: str) -> None:
        if self.store.exists(job):
            with logging_about(job=job):
                _log.exception("Job %s stopped, and will be taken up again", job)

    @contextmanager
    def _executor(self, spec: JobSpec, state: State) -> Iterator[Executor]:
        # Workers cannot see the data folder.
        if self._cluster is None or spec.uploaded:
            with self.models.batcher(spec, state.precision) as batcher:
                yield LocalExecutor(batcher)
        else:
            from skewbox.service.jobs.dask.client import DaskExecutor

            served = self.models.serving(spec)
            card = served.batcher.runtime.card if served else read_card(self.models.folder(spec))
            yield DaskExecutor(self._cluster, card, spec.model_digest, state)
