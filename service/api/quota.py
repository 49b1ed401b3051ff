"""The disk that requests in flight may use between them."""

import shutil
import threading
from pathlib import Path

from skewbox.service.scene.errors import NoRoomError, TooLargeError


class Quota:
    def __init__(self, limit: int | None, folder: Path) -> None:
        """With no `limit`, half of what is now free on the folder's disk."""
        self.limit = limit or shutil.disk_usage(folder).free // 2
        self.used, self.lock = 0, threading.Lock()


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
