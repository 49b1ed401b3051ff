"""Limits on what may be read, on disk space, and on how much work is admitted at once."""

import errno
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

from skewbox.service.core.errors import BusyError, ClientLeftError, NoRoomError, TooLargeError
from skewbox.service.core.stopwatch import Stopwatch

GDAL_CACHE_BYTES = 192 << 20
# Temporary files leave this much of the disk free.
_SPARE_DISK_BYTES = 256 << 20
# With less free than this, GDAL may well have taken a failed write for a damaged file.
_FULL_DISK_BYTES = 64 << 10
_NO_TEMPORARY_ROOM = "the disk for temporary files is full; free some space"

# A request is large once it has decoded this many pixels, or has this many tiles to search.
_LARGE_PIXELS, LARGE_TILES = 24_000_000, 32


@dataclass(frozen=True)
class Limits:
    """What reading one source may cost."""

    pixels: int | None = None
    # What a user can do about a source that has more.
    pixels_remedy: str = "search a part with bbox, send it to /jobs, or raise SKEWBOX_MAX_PIXELS"
    bands: int = 512
    # GDAL decodes a block whole, however small a window of it is read.
    block_bytes: int = 1 << 30
    # Rows that decode to more than this would not stay in GDAL's cache, so they are copied.
    cached_rows_bytes: int = GDAL_CACHE_BYTES // 4
    # Strips can be decoded again, so their copy starts afresh at this size.
    strip_copy_bytes: int = 2 << 30
    # The wait before each further try of a remote read.
    retry_seconds: tuple[float, ...] = (0.2, 1.0)


class Supervisor:
    """Allows everything. A subclass may raise from any method to stop the work."""

    def proceed(self, pixels: int = 0) -> None:
        """Lets the work go on.

        It is called often, and before `pixels` are decoded, and may block.
        """

    def planned(self, tiles: int) -> None:
        """Lets a scene of so many `tiles` be run. It may block."""

    def reserve(self, size: int) -> None:
        """Allows `size` bytes of temporary files to be written; negative once they are removed."""


_CURRENT: ContextVar[Supervisor | None] = ContextVar("supervisor", default=None)


def current_supervisor() -> Supervisor:
    return _CURRENT.get() or Supervisor()


@contextmanager
def supervised(supervisor: Supervisor) -> Iterator[None]:
    """Applies to every raster that is opened inside."""
    token = _CURRENT.set(supervisor)
    try:
        yield
    finally:
        _CURRENT.reset(token)


@contextmanager
def naming_a_full_disk() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise NoRoomError(_NO_TEMPORARY_ROOM) from None
        raise


def check_free(folder: Path, size: int = 0) -> None:
    """Refuses to write `size` bytes of temporary files where they would all but fill the disk."""
    if shutil.disk_usage(folder).free < size + _SPARE_DISK_BYTES:
        raise NoRoomError(_NO_TEMPORARY_ROOM)


def is_full(folder: Path) -> bool:
    return shutil.disk_usage(folder).free < _FULL_DISK_BYTES


def check_job_copy(folder: Path, size: int, name: str) -> None:
    """Refuses a job's input whose decoded copy could never fit."""
    if size > shutil.disk_usage(folder).total / 2:
        raise TooLargeError(
            f"{name} would take over half the disk once decoded; save it as a tiled GeoTIFF"
        )


def check_stored_uploads(
    folder: Path, size: int, *, stored: int, limit: int | None, written: bool
) -> None:
    """Refuses uploads, perhaps `written` already, that cannot be kept beside those `stored`."""
    if limit is not None and size > limit:
        raise TooLargeError(f"the upload is over SKEWBOX_MAX_STORED_BYTES, {limit:,} bytes")
    room = stored + written * size + shutil.disk_usage(folder).free
    if stored + size > (limit or room // 2):
        raise NoRoomError(
            "the disk is too full to keep these uploads beside those of stored jobs; delete "
            "some jobs, free some space, or raise SKEWBOX_MAX_STORED_BYTES"
        )


class Quota:
    """The disk that requests in flight may use between them."""

    def __init__(self, limit: int | None, folder: Path) -> None:
        """Sets the `limit`, which by default is half the most that has been free on the disk."""
        self._given, self._folder, self._most = limit, folder, shutil.disk_usage(folder).free
        self.used, self.lock = 0, threading.Lock()

    @property
    def limit(self) -> int:
        # A server that started on a full disk must take uploads once jobs have been deleted.
        self._most = max(self._most, shutil.disk_usage(self._folder).free)
        return self._given or self._most // 2


class QuotaShare:
    """One request's part of the quota, which it gives back on leaving the context."""

    def __init__(self, quota: Quota) -> None:
        self._quota, self._used = quota, 0

    def __enter__(self) -> "QuotaShare":
        return self

    def __exit__(self, *exception: object) -> None:
        self.reserve(-self._used)

    def check(self, size: int) -> None:
        if self._used + size > self._quota.limit:
            raise TooLargeError(
                f"the request needs more than the {self._quota.limit:,} bytes that all temporary "
                "files may take; name a tiled GeoTIFF by path in /jobs, or raise "
                "SKEWBOX_MAX_TEMPORARY_BYTES"
            )
        if self._quota.used + size > self._quota.limit:
            raise NoRoomError(
                "other requests are using the disk that SKEWBOX_MAX_TEMPORARY_BYTES allows; "
                "try again"
            )

    def reserve(self, size: int) -> None:
        with self._quota.lock:
            self.check(size)
            self._quota.used += size
            self._used += size


class AdmissionQueue:
    """Lets `width` pieces of work run at once, first come, first served."""

    def __init__(self, width: int) -> None:
        self._width, self._changed = width, threading.Condition()
        self._queue: list[object] = []

    @property
    def waiting(self) -> int:
        return max(0, len(self._queue) - self._width)

    @contextmanager
    def admitted(self, proceed: Callable[[], None]) -> Iterator[None]:
        """Waits for a place, and holds it. `proceed` is called meanwhile, and may raise."""
        ticket = object()
        with self._changed:
            self._queue.append(ticket)
        try:
            while not self._has_place(ticket):
                proceed()
            yield
        finally:
            with self._changed:
                self._queue.remove(ticket)
                self._changed.notify_all()

    def _has_place(self, ticket: object) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: ticket in self._queue[: self._width], 0.2)


class AdmissionControl:
    """Bounds a server's requests. Large scenes wait for each other, and small ones pass them."""

    def __init__(self, requests: int, scenes: int) -> None:
        self._places = threading.Semaphore(requests)
        self.small, self.large = AdmissionQueue(scenes), AdmissionQueue(scenes)

    @property
    def waiting(self) -> int:
        return self.small.waiting + self.large.waiting

    @contextmanager
    def place(self) -> Iterator[None]:
        if not self._places.acquire(blocking=False):
            raise BusyError(
                "the server has as many requests as SKEWBOX_MAX_REQUESTS allows; try again"
            )
        try:
            yield
        finally:
            self._places.release()


class AdmittedRequest(Supervisor):
    """One request's work. Its size shows only as it is read, so it starts among the small."""

    def __init__(
        self,
        admission: AdmissionControl,
        share: QuotaShare,
        seconds: float,
        stopwatch: Stopwatch | None = None,
    ) -> None:
        self._admission, self._share, self._seconds = admission, share, seconds
        self._stopwatch, self._place = stopwatch or Stopwatch(), ExitStack()
        self._pixels, self._is_large = 0, False
        self._deadline = time.monotonic() + seconds
        self.abandoned = False

    @contextmanager
    def running(self) -> Iterator[None]:
        with self._place, supervised(self):
            self._wait_in(self._admission.small)
            yield

    def proceed(self, pixels: int = 0) -> None:
        self._pixels += pixels
        self._go_on(is_large=self._pixels > _LARGE_PIXELS)

    def planned(self, tiles: int) -> None:
        self._go_on(is_large=tiles > LARGE_TILES)

    def reserve(self, size: int) -> None:
        self._share.reserve(size)

    def _check(self) -> None:
        if self.abandoned:
            raise ClientLeftError("the client left")
        if time.monotonic() > self._deadline:
            raise TooLargeError(
                f"the request took over {self._seconds:g} seconds; send the image to /jobs, or "
                "raise SKEWBOX_MAX_REQUEST_SECONDS"
            )

    def _go_on(self, *, is_large: bool) -> None:
        self._check()
        if is_large and not self._is_large:
            self._is_large = True
            self._place.close()
            self._wait_in(self._admission.large)

    def _wait_in(self, queue: AdmissionQueue) -> None:
        with self._stopwatch.stage("queue"):
            self._place.enter_context(queue.admitted(self._check))
