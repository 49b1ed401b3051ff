"""Gives freed memory back. glibc keeps each thread's peak, so a busy server would seem to leak."""

import asyncio
import ctypes
import platform
import time

# The next request has to take the memory back, which costs a tenth of a 4096² scene's time.
_SECONDS_BETWEEN = 10


class Trimmer:
    def __init__(self) -> None:
        self._trim = ctypes.CDLL(None).malloc_trim if platform.libc_ver()[0] == "glibc" else None
        self._next = 0.0

    def trim_soon(self) -> None:
        """Called from the event loop. No request waits for it."""
        if self._trim is not None and time.monotonic() >= self._next:
            self._next = time.monotonic() + _SECONDS_BETWEEN
            asyncio.get_running_loop().run_in_executor(None, self._trim, ctypes.c_size_t(0))
