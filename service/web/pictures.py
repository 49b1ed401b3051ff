"""An input's picture for the page: opened as the model saw it, and decoded by a few threads."""

import asyncio
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

from starlette.requests import ClientDisconnect, Request

from skewbox.model.files import replacing
from skewbox.service.core.errors import ChangedError, MissingError, StoppedError
from skewbox.service.core.limits import Supervisor, naming_a_full_disk, supervised
from skewbox.service.inference.results import Metadata
from skewbox.service.io.dataset import open_dataset
from skewbox.service.io.files import Files
from skewbox.service.io.gdal import HandleThread
from skewbox.service.io.sources import Source
from skewbox.service.jobs.store import JobStore
from skewbox.service.raster.reader import SceneReader, open_scene
from skewbox.service.web.pyramid import Place, Pyramid, first_stored_level

# Of the stored tiles' layout.
_VERSION = 1
_RECORDING = threading.Lock()

_BUILDS_AT_ONCE = 2
_POLL_SECONDS = 1
# A build that nobody has asked about for this long stops, and a file that is not read is closed.
_IDLE_SECONDS = 5


@dataclass(frozen=True)
class Picture:
    source: Source
    metadata: Metadata
    pyramid: Pyramid
    # The digest of the files that it was first shown from.
    fingerprint: str

    @contextmanager
    def open(self) -> Iterator[SceneReader]:
        metadata = self.metadata
        with (
            naming_a_full_disk(),
            open_scene(self.source, bands=metadata.bands, rescale=metadata.rescale) as scene,
        ):
            if self.source.kind != "upload" and scene.files.fingerprint != self.fingerprint:
                raise _changed(self.source)
            yield scene


def find_picture(store: JobStore, job: str, index: int) -> Picture:
    """Decodes no pixels. Refuses an input that is no longer what was searched."""
    source, result = store.finished_input(job, index)
    with store.open(job) as database:
        searched = database.state().updated
    metadata, folder = result.metadata, store.root / job / f"picture-{index}.v{_VERSION}"
    source = replace(source, scratch=folder)
    with naming_a_full_disk():
        folder.mkdir(exist_ok=True)
        try:
            with open_dataset(source) as dataset:
                first, files, shape = first_stored_level(dataset), dataset.inputs, dataset.shape
        except MissingError:
            raise MissingError(f"{source.name} is no longer where it was searched") from None
        # An orientation tag may have turned it.
        if sorted(shape) != sorted((metadata.height, metadata.width)):
            raise _changed(source)
        if source.kind != "upload":
            _check_unchanged(files, folder / "fingerprint", searched)
    pyramid = Pyramid(metadata.width, metadata.height, first, folder)
    return Picture(source, metadata, pyramid, files.fingerprint)


def _check_unchanged(files: Files, record: Path, searched: datetime) -> None:
    if not record.exists():
        # Unlike the time of writing, this one moves when an older file is put in its place.
        times = [path.stat().st_ctime for path in files.versions if isinstance(path, Path)]
        if max(times, default=0) > searched.timestamp():
            raise _changed(files.source)
        with _RECORDING, replacing(record) as partial:
            partial.write_text(files.fingerprint)
    if record.read_text() != files.fingerprint:
        raise _changed(files.source)


def _changed(source: Source) -> ChangedError:
    return ChangedError(f"{source.name} has changed since it was searched; search it again")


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


class PyramidBuilder:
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


class TileRenderer:
    """Reads tiles straight from a file, one at a time. Call it from the event loop."""

    def __init__(self) -> None:
        self._thread, self._lock = HandleThread[SceneReader]("tiles"), asyncio.Lock()
        self._closing: asyncio.TimerHandle | None = None

    async def read(self, picture: Picture, place: Place, request: Request) -> bytes:
        def render(scene: SceneReader) -> bytes:
            tile = picture.pyramid.read(scene, place)
            scene.files.check_unchanged()
            return tile

        async with self._lock:
            # A map withdraws its requests for the tiles that it has moved past.
            if await request.is_disconnected():
                raise ClientDisconnect
            if self._closing:
                self._closing.cancel()
            try:
                return await asyncio.wrap_future(
                    self._thread.submit(picture.pyramid.folder, picture.open, render)
                )
            finally:
                self._closing = asyncio.get_running_loop().call_later(_IDLE_SECONDS, self.release)

    def release(self) -> None:
        self._thread.release()
