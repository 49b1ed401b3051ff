"""Which backends this machine's processor and GPU allow. No framework is imported to ask."""

import ctypes
import functools
import sys

from skewbox.model.host import cpu_features
from skewbox.model.store.card import ModelCard

_VNNI = ("avx512vnni", "avxvnni")

_COMPUTE_CAPABILITY_MAJOR, _COMPUTE_CAPABILITY_MINOR = 75, 76


def int8_blocked_reason(card: ModelCard) -> str | None:
    """Why the model's int8 trunk cannot be trusted here."""
    if "avx2" not in cpu_features():
        return "this processor has no AVX2 instructions"
    if card.int8_needs_vnni and cpu_features().isdisjoint(_VNNI):
        return "this processor has no VNNI instructions; fit the int8 trunk again to do without"
    return None


@functools.cache
def gpu_identity() -> str | None:
    """The first GPU's name, compute capability and driver version."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None
    device, major, minor, version = (ctypes.c_int() for _ in range(4))
    name = ctypes.create_string_buffer(256)
    failed = (
        driver.cuInit(0)
        or driver.cuDeviceGet(ctypes.byref(device), 0)
        or driver.cuDeviceGetName(name, len(name), device)
        or driver.cuDeviceGetAttribute(ctypes.byref(major), _COMPUTE_CAPABILITY_MAJOR, device)
        or driver.cuDeviceGetAttribute(ctypes.byref(minor), _COMPUTE_CAPABILITY_MINOR, device)
        or driver.cuDriverGetVersion(ctypes.byref(version))
    )
    if failed:
        return None
    return f"{name.value.decode()}, sm_{major.value}{minor.value}, CUDA driver {version.value}"
