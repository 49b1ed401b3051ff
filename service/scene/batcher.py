"""Runs the tiles of every request in flight through one model."""

import copy
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Self

import numpy as np

from skewbox.export.runtimes.base import Runtime, TileResult
from skewbox.model.boxes import Pixels
from skewbox.model.errors import DeviceLostError

# A tile, its result, and when it was submitted.
_Job = tuple[Pixels, Future[TileResult], float]
# However busy the foreground is, the background gets one batch in this many.
_BACKGROUND_TURN = 8


@dataclass
class Tally:
    """What one queue has been through so far."""

    tiles: int = 0
    # The tiles that its batches had room for.
    places: int = 0
    model_seconds: float = 0
    waited_seconds: float = 0


class Batcher:
    """First come, first served. Its threads run while it is entered as a context.

    `background` is the same batcher with a queue of its own, which gives way to this one's.
    """

    def __init__(
        self,
        runtime: Runtime,
        on_device_lost: Callable[[DeviceLostError], None] = lambda error: None,
    ) -> None:
        self.runtime, self._on_device_lost = runtime, on_device_lost
        # As many tiles as keep every stream busy while the next are read.
        self.depth = max(8, 2 * runtime.batch_size * runtime.streams)
        self._waiting: deque[_Job] = deque()
        self._room = threading.Semaphore(self.depth)
        self._changed = threading.Condition()
        self._open = threading.Event()
        self._turns, self.tally = 0, Tally()
        self._threads = [
            threading.Thread(target=self._serve, name=f"stream-{i}", daemon=True)
            for i in range(runtime.streams)
        ]
        self.background = copy.copy(self)
        self.background._waiting, self.background._room = deque(), threading.Semaphore(self.depth)
        self.background.tally = Tally()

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

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def submit(self, tile: Pixels) -> Future[TileResult]:
        """Blocks while the queue is full. A cancelled future's tile is skipped."""
        future: Future[TileResult] = Future()
        self._room.acquire()
        with self._changed:
            if not self._open.is_set():
                self._room.release()
                raise RuntimeError("the batcher is not running")
            self._waiting.append((tile, future, time.perf_counter()))
            self._changed.notify()
        return future

    def _serve(self) -> None:
        while taken := self._take():
            batch, tally = taken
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
                self._count(jobs, tally, started)
                for (_, future, _), result in zip(jobs, results, strict=True):
                    future.set_result(result)

    def _count(self, jobs: list[_Job], tally: Tally, started: float) -> None:
        with self._changed:
            tally.tiles += len(jobs)
            tally.places += self.runtime.batch_size
            tally.model_seconds += time.perf_counter() - started
            tally.waited_seconds += sum(started - submitted for _, _, submitted in jobs)

    def _take(self) -> tuple[list[_Job], Tally] | None:
        """The oldest tile and those of its shape right behind it; nothing once closed and empty."""
        with self._changed:
            queues = [self, self.background]
            self._changed.wait_for(
                lambda: any(queue._waiting for queue in queues) or not self._open.is_set()
            )
            self._turns += 1
            if self._turns % _BACKGROUND_TURN == 0:
                queues.reverse()
            queue = next((queue for queue in queues if queue._waiting), None)
            if queue is None:
                return None
            waiting = queue._waiting
            batch = [waiting.popleft()]
            shape, size = batch[0][0].shape, self.runtime.batch_size
            while len(batch) < size and waiting and waiting[0][0].shape == shape:
                batch.append(waiting.popleft())
        queue._room.release(len(batch))
        return batch, queue.tally


def _stacked(tiles: list[Pixels]) -> Pixels:
    return np.stack(tiles) if len(tiles) > 1 else np.ascontiguousarray(tiles[0])[None]
