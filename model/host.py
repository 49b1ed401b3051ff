"""What this machine has: its cores, its instructions and the optional parts of the install."""

import functools
import os
import shlex
import sys
from importlib.util import find_spec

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


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def require(extra: str) -> None:
    """Fails now, where the import might come only after hours of work."""
    for module in EXTRAS[extra]:
        if find_spec(module) is None:
            raise ModuleNotFoundError(name=module)


def how_to_install(extra: str) -> str:
    """Says how to install an extra into this Python, whose `pip` may not be the one on the path."""
    command = f"{shlex.quote(sys.executable)} -m pip install '.[{extra}]'"
    return f"install the {extra} extra from skewbox's checkout: {command}"
