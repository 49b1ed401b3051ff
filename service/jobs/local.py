"""Searches blocks in this process."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager

from skewbox.service.jobs.scoring import Results
from skewbox.service.scene.batcher import Batcher
from skewbox.service.scene.plan import Plan
from skewbox.service.scene.search import Search

_LARGE_TILES = 32


class LargeScenes:
    """A few keep the model busy, and each holds memory and perhaps a copy on disk."""

    def __init__(self, count: int) -> None:
        self._places = threading.Semaphore(count)

    @contextmanager
    def turn(self, plan: Plan, proceed: Callable[[], None]) -> Iterator[None]:
        if plan.tile_count <= _LARGE_TILES:
            yield
            return
        while not self._places.acquire(timeout=0.2):
            proceed()
        try:
            yield
        finally:
            self._places.release()


class LocalExecutor:
    def __init__(self, batcher: Batcher) -> None:
        runtime = batcher.runtime
        self._batcher, self.card, self.ran_on = batcher, runtime.card, runtime
        self.lanes = min(32, runtime.streams * runtime.batch_size + 2)
        self._large = LargeScenes(max(2, runtime.streams // 4))

    def obstacle(self) -> str | None:
        return None

    def warnings(self) -> list[str]:
        return []

    def search(self, plan: Plan, indices: Sequence[int], proceed: Callable[[], None]) -> Results:
        with (
            self._large.turn(plan, proceed),
            closing(Search(plan, self._batcher).blocks(indices, proceed)) as results,
        ):
            yield from zip(indices, results, strict=True)
