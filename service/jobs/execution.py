"""Executes one job, from claiming it to its last commit: its threads, retries and progress."""

import logging
import sqlite3
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from contextvars import copy_context
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

from filelock import FileLock

from skewbox.model.errors import ModelError, SkewboxError
from skewbox.service.core.errors import (
    TRANSIENT,
    ClusterAwayError,
    NoRoomError,
    StoppedError,
    WorkerKilledError,
)
from skewbox.service.core.limits import Supervisor, check_job_copy, is_full, supervised
from skewbox.service.inference.blocks import BlockResult
from skewbox.service.inference.pipeline import Checkpoints, Executor, detect
from skewbox.service.inference.plan import Plan
from skewbox.service.inference.results import Metadata, SceneResult
from skewbox.service.jobs.database import Database, pack, unpack
from skewbox.service.jobs.records import Entry, InputStatus, JobSpec, State, now
from skewbox.service.jobs.recovery import (
    FINISHING,
    SUSPECT_STRIKES,
    WAITING,
    WORKING,
    InFlightLog,
    InputQueue,
)
from skewbox.service.jobs.store import JobStore, cannot_write

# The time left follows the pace of this many recent commits.
_PACE_COMMITS = 2400


_log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LOOKS = 5

_COMMIT_SECONDS = 0.25
_STOP_SECONDS = 10

T = TypeVar("T")
OpenExecutor = Callable[[JobSpec, State], AbstractContextManager[Executor]]


@dataclass
class _Change:
    shown: InputStatus
    share: float = 0
    blocks: list[tuple[str, int, bytes]] = field(default_factory=list)
    metadata: Metadata | None = None
    packed: bytes = b""
    footprint: bytes | None = None


class ProgressWriter:
    """Commits a job's progress in batches.

    Any thread may report. One commits, and `state` is what it last committed.
    """

    def __init__(self, database: Database, strikes: dict[int, int]) -> None:
        self._database, self.strikes, self.state = database, strikes, database.state()
        self._shares = {shown.index: shown.progress / 100 for shown in database.begun()}
        self._lock = threading.Lock()
        self._changes: dict[int, _Change] = {}
        # A batch that could not be written waits here.
        self._batch: dict[int, _Change] = {}
        self._pace: deque[tuple[float, float]] = deque(maxlen=_PACE_COMMITS)

    def advance(self, entry: Entry, share: float, *blocks: tuple[str, int, bytes]) -> None:
        shown = InputStatus(
            index=entry.index, name=entry.name, status="running", progress=min(int(100 * share), 99)
        )
        with self._lock:
            change = self._changes.setdefault(entry.index, _Change(shown))
            change.shown, change.share = shown, share
            change.blocks += blocks

    def succeed(self, entry: Entry, result: SceneResult) -> None:
        shown = successful_input(entry, result.metadata)
        self._settle(_Change(shown, 1, [], result.metadata, pack(result), result.footprint))

    def fail(self, entry: Entry, reason: str) -> None:
        self._settle(_Change(entry.failed(reason), 1))

    def commit(self) -> set[int]:
        """Returns the inputs that made progress. If it raises, nothing is lost: call it again."""
        if not self._batch:
            with self._lock:
                self._batch, self._changes = self._changes, {}
        batch, database = self._batch, self._database
        if not batch:
            return set()
        ended = [change for change in batch.values() if change.shown.status != "running"]
        moved = {i for i, change in batch.items() if change.blocks}
        moved.update(change.shown.index for change in ended)
        strikes = {index: count for index, count in self.strikes.items() if index not in moved}
        shares = self._shares | {index: change.share for index, change in batch.items()}
        state = self.state.model_copy(deep=True)
        for change in ended:
            del shares[change.shown.index]
            if change.metadata is None:
                state.failed += 1
            else:
                state.add(change.shown.name, change.metadata)
        state.done, state.updated = state.successful + state.failed + sum(shares.values()), now()
        state.seconds_left = self._seconds_left(state)

        with database.transaction():
            database.save_inputs(change.shown for change in batch.values())
            database.drop_blocks(change.shown.index for change in ended)
            for index, change in batch.items():
                if change.blocks:
                    database.save_blocks(index, change.blocks)
                if change.packed:
                    database.save_result(index, change.packed)
                if change.footprint:
                    database.save_footprint(index, change.footprint)
            if strikes != self.strikes:
                database.save_strikes(strikes)
            database.save_state(state)
        self.state, self.strikes, self._shares, self._batch = state, strikes, shares, {}
        return moved

    def _settle(self, change: _Change) -> None:
        with self._lock:
            self._changes[change.shown.index] = change

    def _seconds_left(self, state: State) -> float | None:
        self._pace.append((time.monotonic(), state.done))
        (then, before), (later, after) = self._pace[0], self._pace[-1]
        if after <= before:
            return None
        return round((state.total - after) * (later - then) / (after - before), 1)


def successful_input(entry: Entry, metadata: Metadata) -> InputStatus:
    return InputStatus(
        index=entry.index,
        name=entry.name,
        status="successful",
        progress=100,
        count=sum(metadata.counts.values()),
        counts=metadata.counts,
        warnings=metadata.warnings,
    )


def finalise(
    database: Database, spec: JobSpec, state: State, proceed: Callable[[], None], *, able: bool
) -> None:
    """Finishes a job in one transaction, so that a crash never leaves a mosaic half merged."""
    if able:
        try:
            _finalise(database, spec, state.model_copy(deep=True), proceed)
            return
        except (sqlite3.OperationalError, StoppedError):
            raise
        except Exception:  # noqa: BLE001 - the inputs' own results must still be had.
            _log.exception("Comparing a job's inputs failed")
    state = state.model_copy(deep=True)
    state.warnings.append(
        "The inputs could not be compared with each other, so an object in several of them is "
        "counted in each. The server's log may have the cause."
    )
    with database.transaction():
        _close(database, state, failed=spec.mosaic)


def _finalise(database: Database, spec: JobSpec, state: State, proceed: Callable[[], None]) -> None:
    def load(index: int) -> SceneResult:
        proceed()
        return unpack(database.result(index))

    def name_of(index: int) -> str:
        return database.entry(index).name

    merged = state.compare_inputs(
        database.footprints(), load, name_of, mosaic=spec.mosaic, option="mosaic=true"
    )
    with database.transaction():
        for index, result in merged:
            database.save_result(index, pack(result))
            database.save_inputs([successful_input(database.entry(index), result.metadata)])
        _close(database, state, failed=False)


def _close(database: Database, state: State, *, failed: bool) -> None:
    state.status = "failed" if failed or state.failed else "successful"
    state.finished = state.updated = now()
    state.started, state.seconds_left = state.started or state.finished, None
    if state.failed:
        (first,) = database.inputs_json("failed", 0, 1)
        reason = InputStatus.model_validate_json(first).error
        state.message = f"{state.failed} of {state.total} inputs failed; the first: {reason}"
    elif failed:
        state.message = "the mosaic could not be merged; each input's own results are kept"
    database.save_state(state)


@dataclass
class WorkerThreads:
    store: JobStore
    job: str
    spec: JobSpec
    scratch: Path
    progress: ProgressWriter
    queue: InputQueue
    in_flight: InFlightLog
    stopping: threading.Event
    # Cleared while results cannot be written, so that they do not pile up in memory.
    writable: threading.Event
    on_idle: Callable[[], None]

    def __post_init__(self) -> None:
        # By input: why it waits, how far it has ever got, and its failed tries since.
        self.blocked_reasons: dict[int, str] = {}
        self.furthest: dict[int, float] = {}
        self.tries: dict[int, int] = {}

    def work(self, slot: int, executor: Executor) -> None:
        while entry := self.queue.take():
            try:
                self.proceed()
                self._attempt(slot, entry, executor)
            except Exception as error:  # noqa: BLE001 - it ends with this input.
                if self.stopping.is_set() or not self.store.exists(self.job):
                    return
                self._judge(entry, error)
            finally:
                self.queue.release()
            if self.queue.idle or self.queue.isolated is not None:
                self.on_idle()

    def proceed(self) -> None:
        while not (self.writable.is_set() or self.stopping.is_set()):
            self.writable.wait(0.2)
        if self.stopping.is_set():
            raise StoppedError

    def try_suspect(self, slot: int, index: int) -> bool:
        """Makes a suspect wait. False if it has had all its chances."""
        waits = self.store.settings.job_retry_seconds
        excess = self.progress.strikes.get(index, 0) - SUSPECT_STRIKES
        # The first try alone needs no wait, so two quick kills do not slow a job down.
        if 0 < excess < len(waits):
            with self.in_flight.recording(slot, WAITING, index):
                if self.stopping.wait(waits[excess]):
                    raise StoppedError
        return excess < len(waits)

    def _attempt(self, slot: int, entry: Entry, executor: Executor) -> None:
        if not self.try_suspect(slot, entry.index):
            self.progress.fail(
                entry,
                f"the server crashed {self.progress.strikes[entry.index]} times in a row on "
                f"{entry.name}; it may be damaged, or need more memory than the server has",
            )
            return
        source = replace(self.store.source(self.job, self.spec, entry), scratch=self.scratch)
        attempt, spec = _Attempt(self, entry), self.spec
        with self.in_flight.recording(slot, WORKING, entry.index), supervised(attempt):
            result = detect(source, executor, spec.options, checkpoints=attempt, mosaic=spec.mosaic)
            self.progress.succeed(entry, result)
        self.blocked_reasons.pop(entry.index, None)

    def _judge(self, entry: Entry, error: Exception) -> None:
        index, waits = entry.index, self.store.settings.job_retry_seconds
        self.blocked_reasons.pop(index, None)
        if is_full(self.store.root):
            error = NoRoomError("the data folder's disk is full; delete jobs or free some space")
        reason = _describe(entry, error)
        if isinstance(error, NoRoomError | ClusterAwayError):
            self.blocked_reasons[index] = reason
            self.queue.retry(entry, _SECONDS_BETWEEN_LOOKS)
        elif isinstance(error, WorkerKilledError) and self.queue.isolated != index:
            # Dask blames whatever else was on those workers too.
            self.queue.suspect(entry)
        elif not isinstance(error, TRANSIENT):
            self.progress.fail(entry, reason)
        elif (tries := self.tries.get(index, 0)) < len(waits):
            self.tries[index] = tries + 1
            # In a long outage, no input spends a second try before all have had their first.
            self.queue.retry(entry, waits[tries], last=True)
        else:
            self.progress.fail(entry, f"after {tries + 1} tries, {reason}")


class _Attempt(Supervisor, Checkpoints):
    def __init__(self, threads: WorkerThreads, entry: Entry) -> None:
        self._threads, self._entry, self._fingerprint, self._temporary_bytes = threads, entry, "", 0

    def proceed(self, pixels: int = 0) -> None:
        self._threads.proceed()

    def reserve(self, size: int) -> None:
        self._temporary_bytes += size
        if size > 0:
            check_job_copy(self._threads.scratch, self._temporary_bytes, self._entry.name)

    def resume(self, plan: Plan) -> dict[int, BlockResult]:
        threads, stored = self._threads, {}
        if len(plan.blocks) > 1:
            self._fingerprint = plan.fingerprint
            if self._entry.index in threads.furthest:
                with threads.store.open(threads.job) as database:
                    stored = database.blocks(self._entry.index, self._fingerprint)
        tiles = sum(len(plan.blocks[index].tiles) for index in stored)
        threads.progress.advance(self._entry, tiles and tiles / plan.tile_count)
        return {index: BlockResult.from_bytes(data) for index, data in stored.items()}

    def keep(self, index: int, result: BlockResult, share: float) -> None:
        threads, entry = self._threads, self._entry
        if self._fingerprint:
            threads.progress.advance(entry, share, (self._fingerprint, index, result.to_bytes()))
            threads.blocked_reasons.pop(entry.index, None)
            if share > threads.furthest.get(entry.index, 0):
                threads.furthest[entry.index], threads.tries[entry.index] = share, 0


def _describe(entry: Entry, error: Exception) -> str:
    if isinstance(error, SkewboxError):
        return str(error)
    if isinstance(error, OSError | MemoryError):
        cause = getattr(error, "strerror", None) or type(error).__name__
        return f"{entry.name} could not be searched: {cause}"
    _log.error("Searching %s failed", entry.name, exc_info=error)
    return f"the server failed on {entry.name}; its log has the cause"


class JobExecution:
    """Raises filelock's Timeout if another server has the job. Once made, it must be `run`."""

    def __init__(self, store: JobStore, job: str, scratch: Path) -> None:
        self._store, self._job, folder = store, job, store.root / job
        self._stopping, self._writable, self._wake = (threading.Event() for _ in range(3))
        self._writable.set()
        with ExitStack() as stack:
            stack.enter_context(FileLock(folder / "owner.lock", blocking=False, thread_local=False))
            self._database = database = stack.enter_context(Database(folder))
            self._spec, self._entries = database.spec(), database.unfinished()
            self._in_flight = InFlightLog(folder)
            stack.callback(self._in_flight.close)
            self._progress = ProgressWriter(database, self._in_flight.judge(database.strikes()))
            strikes = self._progress.strikes
            self._queue = InputQueue(
                self._entries, {index for index in strikes if strikes[index] >= SUSPECT_STRIKES}
            )
            self._threads = WorkerThreads(
                store,
                job,
                self._spec,
                scratch,
                self._progress,
                self._queue,
                self._in_flight,
                self._stopping,
                self._writable,
                self._wake.set,
            )
            self._threads.furthest.update((shown.index, 0) for shown in database.begun())
            self._resources = stack.pop_all()

    @property
    def isolating(self) -> bool:
        """Whether a suspect is being tried, so that no other job should start."""
        return self._queue.isolating and self._job not in self._store.blocked_reasons

    def stop(self) -> None:
        self._stopping.set()
        self._wake.set()

    def run(self, open_executor: OpenExecutor, upgraded: Callable[[JobSpec], JobSpec]) -> None:
        with self._resources, suppress(StoppedError):
            try:
                if not self._progress.state.finished:
                    _log.info("Taking up the job, with %d inputs left", len(self._entries))
                    self._write(self._save_strikes)
                    if self._entries and (spec := upgraded(self._spec)) != self._spec:
                        self._write(lambda: self._change_model(spec))
                    self._run_inputs(open_executor)
                    self._finalise()
            finally:
                self._store.blocked_reasons.pop(self._job, None)

    def _save_strikes(self) -> None:
        if self._progress.strikes != self._database.strikes():
            with self._database.transaction():
                self._database.save_strikes(self._progress.strikes)

    def _change_model(self, spec: JobSpec) -> None:
        """Starts the unfinished inputs over on another model, and marks the finished ones."""
        database, state = self._database, self._progress.state.model_copy(deep=True)
        earlier = [database.input(entry.index) for entry in database.successful()]
        for shown in earlier:
            shown.warnings.append("It was searched before an upgrade replaced the model.")
        state.precision = None
        state.warnings.append(
            f"An upgrade replaced the model {spec.model}. {len(earlier)} of the inputs had been "
            "searched by then, and say so in their warnings; the others have the new model."
        )
        with database.transaction():
            database.drop_blocks(entry.index for entry in self._entries)
            database.save_inputs(earlier)
            database.save_state(state)
            database.save_spec(spec)
        self._spec, self._progress.state = spec, state

    def _run_inputs(self, open_executor: OpenExecutor) -> None:
        if not self._entries:
            return
        try:
            with open_executor(self._spec, self._progress.state) as executor:
                while self._waits(executor.blocked_reason()):
                    self._pause(_COMMIT_SECONDS)
                state = self._progress.state
                state.status, state.started = "running", state.started or now()
                state.precision = executor.ran_on.precision
                self._supervise(executor)
        except ModelError as error:
            for entry in self._database.unfinished():
                self._progress.fail(entry, str(error))
            self._write(self._progress.commit)

    def _supervise(self, executor: Executor) -> None:
        progress = self._progress
        threads = [
            threading.Thread(
                target=copy_context().run, args=(self._threads.work, slot, executor), daemon=True
            )
            for slot in range(min(executor.threads, len(self._entries)))
        ]
        for thread in threads:
            thread.start()
        try:
            while progress.state.successful + progress.state.failed < progress.state.total:
                self._pause(_COMMIT_SECONDS)
                warnings = progress.state.warnings
                warnings += [text for text in executor.warnings() if text not in warnings]
                self._queue.clear_suspicion(self._write(progress.commit))
                held_up = min(self._threads.blocked_reasons.copy().values(), default=None)
                self._waits(executor.blocked_reason() or held_up)
        except BaseException:
            self.stop()
            self._in_flight.close()
            raise
        finally:
            self._queue.close()
            deadline = time.monotonic() + _STOP_SECONDS
            for thread in threads:
                thread.join(max(0, deadline - time.monotonic()))
            with suppress(sqlite3.Error):
                progress.commit()

    def _finalise(self) -> None:
        able = self._threads.try_suspect(0, FINISHING)

        def attempt() -> None:
            with self._in_flight.recording(0, WORKING, FINISHING):
                finalise(self._database, self._spec, self._progress.state, self._check, able=able)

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

    def _waits(self, blocked_reason: str | None) -> bool:
        blocked_reasons = self._store.blocked_reasons
        if blocked_reason is None:
            blocked_reasons.pop(self._job, None)
            return False
        if self._job not in blocked_reasons:
            _log.warning("Job %s is paused: %s", self._job, blocked_reason)
        blocked_reasons[self._job] = blocked_reason
        return True

    def _pause(self, seconds: float) -> None:
        self._wake.wait(seconds)
        self._wake.clear()
        self._check()

    def _check(self) -> None:
        if self._stopping.is_set() or not self._store.exists(self._job):
            raise StoppedError
