"""Reads a plan's blocks ahead on several cores, for a model that outruns one."""

from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cached_property

from skewbox.model.boxes import Pixels
from skewbox.model.cores import usable_cores
from skewbox.service.scene.plan import Plan
from skewbox.service.scene.scene import open_scene
from skewbox.service.scene.tiling import Rectangle
from skewbox.service.scene.view import View

_MAX_READERS = 8
# One reader feeds about this many cores that run a model.
_CORES_A_READER = 8
# Each reader opens the file for itself, which fewer blocks would not repay.
_MIN_BLOCKS = 8


def read_ahead(
    plan: Plan, areas: Sequence[Rectangle], streams: int
) -> Generator[Pixels | None, None, None]:
    """The pixels of each area of the view, in order. `streams` is the runtime's."""
    cores, colours = usable_cores(), plan.view.scene.colours
    count = min(max(cores // _CORES_A_READER, cores - streams + 1), _MAX_READERS)
    if count < 2 or len(areas) < _MIN_BLOCKS or not colours.is_cheap_to_reopen:
        yield from map(plan.view.read_stored, areas)
        return
    with ExitStack() as stack:
        readers = deque(stack.enter_context(closing(_Reader(plan))) for _ in range(count))
        ahead: deque[Future[Pixels | None]] = deque()
        for previous, area in zip([areas[0], *areas], areas, strict=False):
            # Areas side by side share their strips, which one reader decodes once.
            if area.top != previous.top or not colours.is_striped:
                readers.rotate()
            ahead.append(readers[0].read(area))
            if len(ahead) > 2 * count:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()


class _Reader:
    """A thread with its own copy of the open scene, since GDAL's belong to one thread."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._stack, self._thread = plan, ExitStack(), ThreadPoolExecutor(1, "reader")

    def read(self, area: Rectangle) -> Future[Pixels | None]:
        return self._thread.submit(lambda: self._view.read_stored(area))

    def close(self) -> None:
        self._thread.submit(self._stack.close)
        self._thread.shutdown()

    @cached_property
    def _view(self) -> View:
        view, options = self._plan.view, self._plan.options
        scene = open_scene(view.scene.source, bands=options.bands, rescale=options.rescale)
        return replace(view, scene=self._stack.enter_context(scene))
