"""What this machine has: its cores, its instructions and the optional parts of the install."""

import functools
import math
import os
import shlex
import sys
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from skewbox.model.errors import SkewboxError

# The modules that each extra brings.
EXTRAS = {
    "train": (
        "torch",
        "torchvision",
        "timm",
        "safetensors",
        "onnxscript",
        "cv2",
        "tensorboardX",
    ),
    "tensorrt": ("tensorrt", "triton"),
    "cluster": ("dask", "distributed"),
}


@functools.cache
def cpu_features() -> frozenset[str]:
    # Every command imports this module, and few need LLVM.
    from llvmlite.binding import get_host_cpu_features

    return frozenset(name for name, present in get_host_cpu_features().items() if present)


def usable_cores(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """Counts the cores that this process may keep busy, within its container's quota."""
    if asked := os.environ.get("SKEWBOX_CORES"):
        if not (asked.isdecimal() and int(asked)):
            raise SkewboxError(f"SKEWBOX_CORES must be a whole number above 0, not {asked!r}")
        return int(asked)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    # In both versions of cgroups, having no quota reads as something other than a count.
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):
            quota, period = map(int, " ".join((cgroup / n).read_text() for n in names).split())
            if quota > 0:
                return min(cores or 1, math.ceil(quota / period))
    return cores or 1


def require(extra: str) -> None:
    """Fails now, where the import might come only after hours of work."""
    for module in EXTRAS[extra]:
        if find_spec(module) is None:
            raise ModuleNotFoundError(name=module)


def how_to_install(extra: str) -> str:
    """Says how to install an extra into this Python, whose `pip` may not be the one on the path."""
    command = f"{shlex.quote(sys.executable)} -m pip install '.[{extra}]'"
    return f"install the {extra} extra from skewbox's checkout: {command}"
