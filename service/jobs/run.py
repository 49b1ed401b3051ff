"""One job in this server's hands, from claiming it to its last commit."""

import logging
import sqlite3
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from contextvars import copy_context
from pathlib import Path
from typing import TypeVar

from filelock import FileLock

from skewbox.model.errors import ModelError
from skewbox.service.jobs.backlog import Backlog
from skewbox.service.jobs.crashes import FINISHING, SUSPECT_STRIKES, WORKING, FlightRecorder
from skewbox.service.jobs.database import Database
from skewbox.service.jobs.errors import StoppedError
from skewbox.service.jobs.finishing import finish
from skewbox.service.jobs.lanes import Lanes
from skewbox.service.jobs.ledger import Ledger
from skewbox.service.jobs.records import Order, State, now
from skewbox.service.jobs.scoring import Executor
from skewbox.service.jobs.store import Store, cannot_write

_COMMIT_SECONDS = 0.25
_STOP_SECONDS = 10

T = TypeVar("T")
OpenExecutor = Callable[[Order, State], AbstractContextManager[Executor]]

_log = logging.getLogger(__name__)


class Run:
    """Raises filelock's Timeout if another server has the job. Once made, it must be `run`."""

    def __init__(self, store: Store, job: str, scratch: Path) -> None:
        self._store, self._job, folder = store, job, store.root / job
        self._stopping, self._writable, self._wake = (threading.Event() for _ in range(3))
        self._writable.set()
        with ExitStack() as stack:
            stack.enter_context(FileLock(folder / "owner.lock", blocking=False, thread_local=False))
            self._database = database = stack.enter_context(Database(folder))
            self._order, self._entries = database.order(), database.unfinished()
            self._recorder = FlightRecorder(folder)
            stack.callback(self._recorder.close)
            self._ledger = Ledger(database, self._recorder.judge(database.strikes()))
            strikes = self._ledger.strikes
            self._backlog = Backlog(
                self._entries, {index for index in strikes if strikes[index] >= SUSPECT_STRIKES}
            )
            self._lanes = Lanes(
                store,
                job,
                self._order,
                scratch,
                self._ledger,
                self._backlog,
                self._recorder,
                self._stopping,
                self._writable,
                self._wake.set,
            )
            self._lanes.furthest.update((shown.index, 0) for shown in database.begun())
            self._resources = stack.pop_all()

    @property
    def isolating(self) -> bool:
        """A suspect is being tried, so no other job should start."""
        return self._backlog.isolating and self._job not in self._store.obstacles

    def stop(self) -> None:
        self._stopping.set()
        self._wake.set()

    def run(self, open_executor: OpenExecutor) -> None:
        with self._resources, suppress(StoppedError):
            try:
                if not self._ledger.state.finished:
                    _log.info("Taking up the job, with %d inputs left", len(self._entries))
                    self._write(self._save_strikes)
                    self._search(open_executor)
                    self._finish()
            finally:
                self._store.obstacles.pop(self._job, None)

    def _save_strikes(self) -> None:
        if self._ledger.strikes != self._database.strikes():
            with self._database.transaction():
                self._database.save_strikes(self._ledger.strikes)

    def _search(self, open_executor: OpenExecutor) -> None:
        if not self._entries:
            return
        try:
            with open_executor(self._order, self._ledger.state) as executor:
                while self._waits(executor.obstacle()):
                    self._pause(_COMMIT_SECONDS)
                state = self._ledger.state
                state.status, state.started = "running", state.started or now()
                state.precision = executor.ran_on.precision
                self._supervise(executor)
        except ModelError as error:
            for entry in self._database.unfinished():
                self._ledger.fail(entry, str(error))
            self._write(self._ledger.commit)

    def _supervise(self, executor: Executor) -> None:
        ledger = self._ledger
        threads = [
            threading.Thread(
                target=copy_context().run, args=(self._lanes.work, lane, executor), daemon=True
            )
            for lane in range(min(executor.lanes, len(self._entries)))
        ]
        for thread in threads:
            thread.start()
        try:
            while ledger.state.successful + ledger.state.failed < ledger.state.total:
                self._pause(_COMMIT_SECONDS)
                warnings = ledger.state.warnings
                warnings += [text for text in executor.warnings() if text not in warnings]
                self._backlog.acquit(self._write(ledger.commit))
                held_up = min(self._lanes.obstacles.copy().values(), default=None)
                self._waits(executor.obstacle() or held_up)
        except BaseException:
            self.stop()
            self._recorder.close()
            raise
        finally:
            self._backlog.close()
            deadline = time.monotonic() + _STOP_SECONDS
            for thread in threads:
                thread.join(max(0, deadline - time.monotonic()))
            with suppress(sqlite3.Error):
                ledger.commit()

    def _finish(self) -> None:
        able = self._lanes.try_suspect(0, FINISHING)

        def attempt() -> None:
            with self._recorder.recording(0, WORKING, FINISHING):
                finish(self._database, self._order, self._ledger.state, self._check, able=able)

        self._write(attempt)
        state = self._database.state()
        _log.info("The job has finished: %s", state.message or state.status)

    def _write(self, write: Callable[[], T]) -> T:
        """Holds the job up until the disk takes it."""
        while True:
            self._check()
            try:
                written = write()
            except sqlite3.OperationalError as error:
                self._check()
                self._writable.clear()
                self._waits(cannot_write(error))
                self._stopping.wait(1)
            else:
                self._writable.set()
                return written

    def _waits(self, obstacle: str | None) -> bool:
        obstacles = self._store.obstacles
        if obstacle is None:
            obstacles.pop(self._job, None)
            return False
        if self._job not in obstacles:
            _log.warning("Job %s is paused: %s", self._job, obstacle)
        obstacles[self._job] = obstacle
        return True

    def _pause(self, seconds: float) -> None:
        self._wake.wait(seconds)
        self._wake.clear()
        self._check()

    def _check(self) -> None:
        if self._stopping.is_set() or not self._store.exists(self._job):
            raise StoppedError
