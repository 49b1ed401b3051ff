"""Which input a job's threads take next."""

import heapq
import threading
import time
from collections import deque
from collections.abc import Collection

from skewbox.service.jobs.records import Entry


class Backlog:
    """In order, but suspects go first, each alone until it has made progress."""

    def __init__(self, entries: list[Entry], suspects: Collection[int]) -> None:
        self._ready = deque(entry for entry in entries if entry.index not in suspects)
        self._suspects = deque(entry for entry in entries if entry.index in suspects)
        self._delayed: list[tuple[float, int, bool, Entry]] = []
        self._busy, self._open, self._changed = 0, True, threading.Condition()
        self.on_trial: int | None = None

    @property
    def isolating(self) -> bool:
        return self.on_trial is not None or bool(self._suspects and not self._busy)

    @property
    def idle(self) -> bool:
        return not (self._busy or self._ready or self._suspects)

    def take(self) -> Entry | None:
        """Blocks until there is one. None once closed."""
        with self._changed:
            while self._open:
                if entry := self._next():
                    self._busy += 1
                    return entry
                self._changed.wait(0.2)
        return None

    def release(self) -> None:
        """Follows each `take`."""
        with self._changed:
            self._busy -= 1

    def retry(self, entry: Entry, seconds: float, *, last: bool = False) -> None:
        """After `seconds`, it goes to the front of the queue, or the back."""
        with self._changed:
            heapq.heappush(self._delayed, (time.monotonic() + seconds, entry.index, last, entry))
        self.acquit([entry.index])

    def accuse(self, entry: Entry) -> None:
        with self._changed:
            self._suspects.append(entry)

    def acquit(self, indices: Collection[int]) -> None:
        with self._changed:
            if self.on_trial in indices:
                self.on_trial = None
                self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._open = False
            self._changed.notify_all()

    def _next(self) -> Entry | None:
        if self.on_trial is not None or (self._suspects and self._busy):
            return None
        if self._suspects:
            self.on_trial = self._suspects[0].index
            return self._suspects.popleft()
        while self._delayed and self._delayed[0][0] <= time.monotonic():
            _, _, last, entry = heapq.heappop(self._delayed)
            if not last:
                return entry
            self._ready.append(entry)
        return self._ready.popleft() if self._ready else None
