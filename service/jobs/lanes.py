"""The threads that work through a job's inputs, and what each kind of failure leads to."""

import logging
import shutil
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from skewbox.model.errors import SkewboxError
from skewbox.service.jobs.backlog import Backlog
from skewbox.service.jobs.crashes import SUSPECT_STRIKES, WAITING, WORKING, FlightRecorder
from skewbox.service.jobs.errors import PASSING, ClusterAwayError, StoppedError, WorkerKilledError
from skewbox.service.jobs.ledger import Ledger
from skewbox.service.jobs.records import Entry, Order
from skewbox.service.jobs.scoring import Checkpoints, Executor, score, stamp_of
from skewbox.service.jobs.store import Store
from skewbox.service.scene.errors import NoRoomError, TooLargeError
from skewbox.service.scene.plan import Plan
from skewbox.service.scene.search import BlockResult

_SECONDS_BETWEEN_LOOKS = 5
# With less free than this, GDAL may well have taken a failed write for a damaged file.
_FULL_BYTES = 64 << 10

_log = logging.getLogger(__name__)


@dataclass
class Lanes:
    store: Store
    job: str
    order: Order
    scratch: Path
    ledger: Ledger
    backlog: Backlog
    recorder: FlightRecorder
    stopping: threading.Event
    # Cleared while results cannot be written, so that they do not pile up in memory.
    writable: threading.Event
    on_idle: Callable[[], None]

    def __post_init__(self) -> None:
        # By input: why it waits, how far it has ever got, and its failed tries since.
        self.obstacles: dict[int, str] = {}
        self.furthest: dict[int, float] = {}
        self.tries: dict[int, int] = {}

    def work(self, lane: int, executor: Executor) -> None:
        while entry := self.backlog.take():
            try:
                self.proceed()
                self._attempt(lane, entry, executor)
            except Exception as error:  # noqa: BLE001 - it ends with this input.
                if self.stopping.is_set() or not self.store.exists(self.job):
                    return
                self._judge(entry, error)
            finally:
                self.backlog.release()
            if self.backlog.idle or self.backlog.on_trial is not None:
                self.on_idle()

    def proceed(self) -> None:
        while not (self.writable.is_set() or self.stopping.is_set()):
            self.writable.wait(0.2)
        if self.stopping.is_set():
            raise StoppedError

    def try_suspect(self, lane: int, index: int) -> bool:
        """Makes a suspect wait. False if it has had all its chances."""
        waits = self.store.settings.job_retry_seconds
        excess = self.ledger.strikes.get(index, 0) - SUSPECT_STRIKES
        # The first try alone needs no wait, so two quick kills do not slow a job down.
        if 0 < excess < len(waits):
            with self.recorder.recording(lane, WAITING, index):
                if self.stopping.wait(waits[excess]):
                    raise StoppedError
        return excess < len(waits)

    def _attempt(self, lane: int, entry: Entry, executor: Executor) -> None:
        if not self.try_suspect(lane, entry.index):
            self.ledger.fail(
                entry,
                f"the server crashed {self.ledger.strikes[entry.index]} times in a row on "
                f"{entry.name}; it may be damaged, or need more memory than the server has",
            )
            return
        source = replace(self.store.source(self.job, self.order, entry), scratch=self.scratch)
        with self.recorder.recording(lane, WORKING, entry.index):
            attempt = _Attempt(self, entry)
            scored = score(source, self.order.options, executor, attempt, mosaic=self.order.mosaic)
            self.ledger.succeed(entry, scored)
        self.obstacles.pop(entry.index, None)

    def _judge(self, entry: Entry, error: Exception) -> None:
        index, waits = entry.index, self.store.settings.job_retry_seconds
        self.obstacles.pop(index, None)
        if shutil.disk_usage(self.store.root).free < _FULL_BYTES:
            error = NoRoomError("the data folder's disk is full; delete jobs or free some space")
        reason = _describe(entry, error)
        if isinstance(error, NoRoomError | ClusterAwayError):
            self.obstacles[index] = reason
            self.backlog.retry(entry, _SECONDS_BETWEEN_LOOKS)
        elif isinstance(error, WorkerKilledError) and self.backlog.on_trial != index:
            # Dask blames whatever else was on those workers too.
            self.backlog.accuse(entry)
        elif not isinstance(error, PASSING):
            self.ledger.fail(entry, reason)
        elif (tries := self.tries.get(index, 0)) < len(waits):
            self.tries[index] = tries + 1
            # In a long outage, no input spends a second try before all have had their first.
            self.backlog.retry(entry, waits[tries], last=True)
        else:
            self.ledger.fail(entry, f"after {tries + 1} tries, {reason}")


class _Attempt(Checkpoints):
    def __init__(self, lanes: Lanes, entry: Entry) -> None:
        self._lanes, self._entry, self._stamp, self._temporary_bytes = lanes, entry, "", 0

    def proceed(self, pixels: int = 0) -> None:
        self._lanes.proceed()

    def reserve(self, size: int) -> None:
        self._temporary_bytes += size
        if size > 0 and self._temporary_bytes > shutil.disk_usage(self._lanes.scratch).total / 2:
            raise TooLargeError(
                f"{self._entry.name} would take over half the disk once decoded; save it as a "
                "tiled GeoTIFF"
            )

    def resume(self, plan: Plan) -> dict[int, BlockResult]:
        lanes, stored = self._lanes, {}
        if len(plan.blocks) > 1:
            self._stamp = stamp_of(plan)
            if self._entry.index in lanes.furthest:
                with lanes.store.open(lanes.job) as database:
                    stored = database.blocks(self._entry.index, self._stamp)
        tiles = sum(len(plan.blocks[index].tiles) for index in stored)
        lanes.ledger.advance(self._entry, tiles and tiles / plan.tile_count)
        return {index: BlockResult.from_bytes(data) for index, data in stored.items()}

    def keep(self, index: int, result: BlockResult, share: float) -> None:
        lanes, entry = self._lanes, self._entry
        if self._stamp:
            lanes.ledger.advance(entry, share, (self._stamp, index, result.to_bytes()))
            lanes.obstacles.pop(entry.index, None)
            if share > lanes.furthest.get(entry.index, 0):
                lanes.furthest[entry.index], lanes.tries[entry.index] = share, 0


def _describe(entry: Entry, error: Exception) -> str:
    if isinstance(error, SkewboxError):
        # The advice that suits /detect.
        return str(error).replace(
            "send it to /jobs, or raise SKEWBOX_MAX_PIXELS", "or raise SKEWBOX_MAX_JOB_PIXELS"
        )
    if isinstance(error, OSError | MemoryError):
        cause = getattr(error, "strerror", None) or type(error).__name__
        return f"{entry.name} could not be searched: {cause}"
    _log.error("Searching %s failed", entry.name, exc_info=error)
    return f"the server failed on {entry.name}; its log has the cause"
