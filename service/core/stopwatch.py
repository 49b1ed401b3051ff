"""Times the stages of one request."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

Stage = Literal["upload", "queue", "open", "search", "merge", "write"]


class Stopwatch:
    def __init__(self) -> None:
        self.seconds: defaultdict[Stage, float] = defaultdict(float)
        self._counted = 0.0

    @contextmanager
    def stage(self, name: Stage) -> Iterator[None]:
        """Times a stage. Time spent in a stage inside this one counts only towards that."""
        started, counted = time.perf_counter(), self._counted
        try:
            yield
        finally:
            own = max(0, time.perf_counter() - started - (self._counted - counted))
            self.seconds[name] += own
            self._counted += own
