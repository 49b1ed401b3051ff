"""Whose turn it is. Large scenes wait for each other, and small ones never wait for those."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from fastapi import HTTPException
from starlette.requests import ClientDisconnect

from skewbox.service.api.quota import Share
from skewbox.service.scene.errors import TooLargeError
from skewbox.service.scene.sources.supervision import Supervisor, supervised
from skewbox.service.scene.stopwatch import Stopwatch
from skewbox.service.settings import Settings

# A request is large once it has decoded this many pixels, or has this many tiles to search.
_LARGE_PIXELS, _LARGE_TILES = 24_000_000, 32


class _Lane:
    """First come, first served: the first `width` of the queue may work."""

    def __init__(self, width: int) -> None:
        self._width, self._changed = width, threading.Condition()
        self._queue: list[Turn] = []

    @property
    def waiting(self) -> int:
        return max(0, len(self._queue) - self._width)

    def enter(self, turn: "Turn") -> None:
        with self._changed:
            self._queue.append(turn)
            while turn not in self._queue[: self._width]:
                turn.check()
                self._changed.wait(0.2)

    def leave(self, turn: "Turn") -> None:
        with self._changed:
            if turn in self._queue:
                self._queue.remove(turn)
                self._changed.notify_all()


class Traffic:
    def __init__(self, settings: Settings) -> None:
        self._places = threading.Semaphore(settings.max_requests)
        self.small, self.large = _Lane(settings.max_scenes), _Lane(settings.max_scenes)

    @property
    def waiting(self) -> int:
        return self.small.waiting + self.large.waiting

    @contextmanager
    def place(self) -> Iterator[None]:
        if not self._places.acquire(blocking=False):
            detail = (
                "the server has as many requests as SKEWBOX_MAX_REQUESTS allows; try again, or "
                "queue the image in /jobs"
            )
            raise HTTPException(429, detail, {"Retry-After": "1"})
        try:
            yield
        finally:
            self._places.release()


class Turn(Supervisor):
    """One request's work. Its size shows only as it is read, so it starts among the small."""

    def __init__(
        self, traffic: Traffic, share: Share, seconds: float, stopwatch: Stopwatch | None = None
    ) -> None:
        self._traffic, self._share, self._seconds = traffic, share, seconds
        self._stopwatch = stopwatch or Stopwatch()
        self._pixels, self._is_large = 0, False
        self._deadline = time.monotonic() + seconds
        self.abandoned = False

    @contextmanager
    def taken(self) -> Iterator[None]:
        try:
            self._wait_for(self._traffic.small)
            with supervised(self):
                yield
        finally:
            self._traffic.small.leave(self)
            self._traffic.large.leave(self)

    def check(self) -> None:
        if self.abandoned:
            raise ClientDisconnect
        if time.monotonic() > self._deadline:
            raise TooLargeError(
                f"the request took over {self._seconds:g} seconds; send the image to /jobs, or "
                "raise SKEWBOX_MAX_REQUEST_SECONDS"
            )

    def proceed(self, pixels: int = 0) -> None:
        self._pixels += pixels
        self._go_on(is_large=self._pixels > _LARGE_PIXELS)

    def on_progress(self, done: int, total: int) -> None:
        self._go_on(is_large=total > _LARGE_TILES)

    def reserve(self, size: int) -> None:
        self._share.reserve(size)

    def _go_on(self, *, is_large: bool) -> None:
        self.check()
        if is_large and not self._is_large:
            self._is_large = True
            self._traffic.small.leave(self)
            self._wait_for(self._traffic.large)

    def _wait_for(self, lane: _Lane) -> None:
        with self._stopwatch.stage("queue"):
            lane.enter(self)
