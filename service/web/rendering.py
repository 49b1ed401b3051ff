"""The few threads that decode pictures, so that looking never takes much from searching."""

import asyncio
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

from starlette.requests import ClientDisconnect, Request

from skewbox.model.errors import SkewboxError
from skewbox.service.jobs.errors import StoppedError
from skewbox.service.scene.pyramid import Place
from skewbox.service.scene.raster import GDAL_ERRORS
from skewbox.service.scene.scene import Scene
from skewbox.service.scene.sources.supervision import Supervisor, naming_a_full_disk, supervised
from skewbox.service.web.picture import Picture

_BUILDS_AT_ONCE = 2
_POLL_SECONDS = 1
# A build that nobody has asked about for this long stops, and a file that is not read is closed.
_IDLE_SECONDS = 5


class _Build(Supervisor):
    def __init__(self, picture: Picture, pool: ThreadPoolExecutor) -> None:
        self.share, self.asked = 0.0, time.monotonic()
        self.future: Future[None] = pool.submit(self._run, picture)

    def proceed(self, pixels: int = 0) -> None:
        if time.monotonic() - self.asked > _IDLE_SECONDS:
            raise StoppedError

    def _advance(self, share: float) -> None:
        self.share = share
        self.proceed()

    def _run(self, picture: Picture) -> None:
        with suppress(StoppedError), supervised(self), naming_a_full_disk():
            self.proceed()
            with picture.open() as scene:
                picture.pyramid.build(scene, self._advance)


class Builder:
    """Builds the pyramids that somebody is waiting for. Call it from the event loop."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(_BUILDS_AT_ONCE, "pyramid")
        self._builds: dict[Path, _Build] = {}

    async def advance(self, picture: Picture) -> float:
        """Starts its build or keeps it going, waits a moment, and gives the share that is done."""
        key, now = picture.pyramid.folder, time.monotonic()
        self._builds = {
            folder: build
            for folder, build in self._builds.items()
            if not build.future.done() or now - build.asked < _IDLE_SECONDS
        }
        build = self._builds[key] = self._builds.get(key) or _Build(picture, self._pool)
        build.asked = now
        waiting = asyncio.wrap_future(build.future)
        # The failure is raised below, by this request or the next.
        waiting.add_done_callback(lambda done: done.cancelled() or done.exception())
        await asyncio.wait([waiting], timeout=_POLL_SECONDS)
        if build.future.done():
            self._builds.pop(key, None)
            build.future.result()
        return build.share


class Reader:
    """Reads tiles straight from a file, one at a time. Call it from the event loop."""

    def __init__(self) -> None:
        self._thread, self._turn = ThreadPoolExecutor(1, "tiles"), asyncio.Lock()
        self._closing: asyncio.TimerHandle | None = None
        # These belong to the thread.
        self._stack = ExitStack()
        self._open: tuple[Path, Scene] | None = None

    async def read(self, picture: Picture, place: Place, request: Request) -> bytes:
        async with self._turn:
            # A map withdraws its requests for the tiles that it has moved past.
            if await request.is_disconnected():
                raise ClientDisconnect
            if self._closing:
                self._closing.cancel()
            try:
                return await asyncio.wrap_future(self._thread.submit(self._read, picture, place))
            finally:
                self._closing = asyncio.get_running_loop().call_later(_IDLE_SECONDS, self.release)

    def release(self) -> None:
        self._thread.submit(self._close)

    def _read(self, picture: Picture, place: Place) -> bytes:
        if self._open is None or self._open[0] != picture.pyramid.folder:
            self._close()
            with naming_a_full_disk():
                self._open = picture.pyramid.folder, self._stack.enter_context(picture.open())
        scene = self._open[1]
        try:
            tile = picture.pyramid.read(scene, place)
            scene.files.check_unchanged()
        except (SkewboxError, *GDAL_ERRORS) as error:
            self._close()
            raise (
                error if isinstance(error, SkewboxError) else scene.source.damaged(error)
            ) from None
        return tile

    def _close(self) -> None:
        self._open = None
        # Closing a file that has changed says so, which is no concern of the next one.
        with suppress(SkewboxError):
            self._stack.close()
