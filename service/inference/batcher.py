"""Runs the tiles of every request in flight through one model."""

import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Self

import numpy as np

from skewbox.export.runtimes.base import Runtime, TileResult
from skewbox.model.errors import DeviceLostError
from skewbox.model.structures.boxes import Pixels

# A tile, its result, and when it was submitted.
_Job = tuple[Pixels, Future[TileResult], float]
# However busy the foreground is, the background gets one batch in this many.
_BACKGROUND_TURN = 8

_log = logging.getLogger(__name__)


@dataclass
class QueueStatistics:
    """What one queue has been through so far."""

    tiles: int = 0
    # The tiles that its batches had room for.
    places: int = 0
    model_seconds: float = 0
    waited_seconds: float = 0


class TileQueue:
    """A bounded queue of tiles for one model. `changed` and `is_open` are its batcher's."""

    def __init__(
        self, runtime: Runtime, changed: threading.Condition, is_open: threading.Event
    ) -> None:
        self.runtime, self._changed, self._open = runtime, changed, is_open
        # As many tiles as keep every stream busy while the next are read.
        self.depth = max(8, 2 * runtime.batch_size * runtime.streams)
        self.statistics = QueueStatistics()
        self._waiting: deque[_Job] = deque()
        self._room = threading.Semaphore(self.depth)

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def submit(self, tile: Pixels) -> Future[TileResult]:
        """Queues a tile, and blocks while the queue is full.

        A cancelled future's tile is skipped.
        """
        future: Future[TileResult] = Future()
        self._room.acquire()
        with self._changed:
            if not self._open.is_set():
                self._room.release()
                raise RuntimeError("the batcher is not running")
            self._waiting.append((tile, future, time.perf_counter()))
            self._changed.notify()
        return future

    def take(self) -> list[_Job]:
        """Removes the oldest tile, and those of its shape right behind it. Hold `changed`."""
        waiting = self._waiting
        batch = [waiting.popleft()]
        shape, size = batch[0][0].shape, self.runtime.batch_size
        while len(batch) < size and waiting and waiting[0][0].shape == shape:
            batch.append(waiting.popleft())
        self._room.release(len(batch))
        return batch


class Batcher(TileQueue):
    """Runs tiles in the order they came, on threads that last while it is entered as a context.

    It is the queue of requests. `background` is that of jobs, which gives way to it.
    """

    def __init__(
        self,
        runtime: Runtime,
        on_device_lost: Callable[[DeviceLostError], None] = lambda error: None,
    ) -> None:
        super().__init__(runtime, threading.Condition(), threading.Event())
        self.background = TileQueue(runtime, self._changed, self._open)
        self._on_device_lost, self._batches = on_device_lost, 0
        self._threads = [
            threading.Thread(target=self._serve, name=f"stream-{i}", daemon=True)
            for i in range(runtime.streams)
        ]

    def __enter__(self) -> Self:
        self._open.set()
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        with self._changed:
            self._open.clear()
            self._changed.notify_all()
        for thread in self._threads:
            thread.join()

    @property
    def running(self) -> bool:
        return self._open.is_set() and all(thread.is_alive() for thread in self._threads)

    def _serve(self) -> None:
        while taken := self._take():
            batch, statistics = taken
            jobs = [job for job in batch if job[1].set_running_or_notify_cancel()]
            if not jobs:
                continue
            started = time.perf_counter()
            try:
                results = self.runtime.detect(_stacked([tile for tile, _, _ in jobs]))
            except Exception as error:  # noqa: BLE001 - each waiting request raises it.
                for _, future, _ in jobs:
                    future.set_exception(error)
                if isinstance(error, DeviceLostError):
                    self._on_device_lost(error)
            else:
                self._count(jobs, statistics, started)
                for (_, future, _), result in zip(jobs, results, strict=True):
                    future.set_result(result)

    def _count(self, jobs: list[_Job], statistics: QueueStatistics, started: float) -> None:
        with self._changed:
            statistics.tiles += len(jobs)
            statistics.places += self.runtime.batch_size
            statistics.model_seconds += time.perf_counter() - started
            statistics.waited_seconds += sum(started - submitted for _, _, submitted in jobs)

    def _take(self) -> tuple[list[_Job], QueueStatistics] | None:
        """Waits for the next batch. There is none once the batcher is closed and empty."""
        with self._changed:
            queues = [self, self.background]
            self._changed.wait_for(
                lambda: any(queue.waiting for queue in queues) or not self._open.is_set()
            )
            self._batches += 1
            if self._batches % _BACKGROUND_TURN == 0:
                queues.reverse()
            return next(((own.take(), own.statistics) for own in queues if own.waiting), None)


def _stacked(tiles: list[Pixels]) -> Pixels:
    return np.stack(tiles) if len(tiles) > 1 else np.ascontiguousarray(tiles[0])[None]


def exit_for_restart(error: DeviceLostError) -> None:
    """A tidy shutdown could hang on the GPU, and staying up would only look healthy."""
    _log.critical("Exiting, since %s", error)
    os._exit(70)
