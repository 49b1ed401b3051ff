"""Takes up unfinished jobs, oldest first and a few at a time, for as long as the server runs."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Self

from filelock import Timeout

from skewbox.model.card import read_card
from skewbox.service.jobs.local import LocalExecutor
from skewbox.service.jobs.models import Models
from skewbox.service.jobs.records import Order, State
from skewbox.service.jobs.run import Run
from skewbox.service.jobs.scoring import Executor
from skewbox.service.jobs.store import Store
from skewbox.service.logs import logging_about

if TYPE_CHECKING:
    from skewbox.service.jobs.cluster import Cluster

# So that a short job does not wait for a long one. Paused jobs count only towards the second.
_MAX_WORKING, _MAX_HELD = 4, 16
_SECONDS_BETWEEN_LOOKS = 1
_SECONDS_AFTER_A_FAULT = 10

_log = logging.getLogger(__name__)


class Runner:
    """Runs while it is entered as a context. `alone` is if no other server shares the store."""

    def __init__(self, store: Store, models: Models, scratch: Path, *, alone: bool = True) -> None:
        self.store, self.models, self._scratch = store, models, scratch
        # Nobody else will take these, even if they were made for other settings.
        self._inherited = set(store.ids() if alone else ())
        self._runs: dict[str, tuple[Run, threading.Thread]] = {}
        self._not_before: dict[str, float] = {}
        self._wake, self._open, self._stack = threading.Event(), True, ExitStack()
        self._thread = threading.Thread(target=self._watch, name="jobs", daemon=True)
        self._cluster: Cluster | None = None

    def __enter__(self) -> Self:
        if self.store.settings.scheduler:
            from skewbox.service.jobs.cluster import Cluster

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
            working = [j for j in working if j not in self.store.obstacles]
            if len(working) >= _MAX_WORKING or len(runs) >= _MAX_HELD:
                break
            if time.monotonic() >= self._not_before.get(job, 0):
                self._claim(job)
        for _, thread in sorted(runs.values(), key=lambda held: not held[0].isolating):
            trial = any(run.isolating and other.is_alive() for run, other in runs.values())
            if thread.ident is None and not trial:
                thread.start()

    def _claim(self, job: str) -> None:
        try:
            with self.store.open(job) as database:
                order = database.order()
            if job in self._inherited or self._suits(order):
                run = Run(self.store, job, self._scratch)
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

    def _suits(self, order: Order) -> bool:
        """Or it is the job of another server on this data folder, and would only fail here."""
        sees = order.uploaded or set(order.roots) <= set(self.store.settings.input_roots)
        return sees and self.models.serving(order) is not None

    def _run(self, job: str, run: Run) -> None:
        try:
            with logging_about(job=job):
                run.run(self._executor)
        except Exception:  # noqa: BLE001 - it is logged, and the job is taken up again.
            self._log_fault(job)
            self._not_before[job] = time.monotonic() + _SECONDS_AFTER_A_FAULT
        self.wake()

    def _log_fault(self, job: str) -> None:
        if self.store.exists(job):
            with logging_about(job=job):
                _log.exception("Job %s stopped, and will be taken up again", job)

    @contextmanager
    def _executor(self, order: Order, state: State) -> Iterator[Executor]:
        # Workers cannot see the data folder.
        if self._cluster is None or order.uploaded:
            with self.models.batcher(order, state.precision) as batcher:
                yield LocalExecutor(batcher)
        else:
            from skewbox.service.jobs.remote import DaskExecutor

            served = self.models.serving(order)
            card = served.batcher.runtime.card if served else read_card(self.models.folder(order))
            yield DaskExecutor(self._cluster, card, order.model_digest, state)
