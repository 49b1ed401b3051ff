"""How whoever asked for a scene can stop, delay or ration the reading of it."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from skewbox.service.scene.errors import NoRoomError

# Temporary files leave this much of the disk free.
SPARE_DISK_BYTES = 256 << 20


class Supervisor:
    """Allows everything. A subclass may raise from any method to stop the work."""

    def proceed(self, pixels: int = 0) -> None:
        """Called often, and before `pixels` are decoded. It may block."""

    def reserve(self, size: int) -> None:
        """Called before `size` bytes of temporary files are written; negative once removed."""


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
            raise NoRoomError("the disk for temporary files is full; free some space") from None
        raise
