"""The disk that requests in flight may use between them."""

import shutil
import threading
from pathlib import Path

from skewbox.service.scene.errors import NoRoomError, TooLargeError


class Quota:
    def __init__(self, limit: int | None, folder: Path) -> None:
        """With no `limit`, half of the most that has been free on the folder's disk."""
        self._given, self._folder, self._most = limit, folder, shutil.disk_usage(folder).free
        self.used, self.lock = 0, threading.Lock()

    @property
    def limit(self) -> int:
        # A server that started on a full disk must take uploads once jobs have been deleted.
        self._most = max(self._most, shutil.disk_usage(self._folder).free)
        return self._given or self._most // 2


class Share:
    """One request's part of the quota, which it gives back on leaving the context."""

    def __init__(self, quota: Quota) -> None:
        self._quota, self._used = quota, 0

    def __enter__(self) -> "Share":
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
