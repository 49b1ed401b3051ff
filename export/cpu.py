"""What this machine's processor can do."""

import functools

from llvmlite.binding import get_host_cpu_features


@functools.cache
def has_vnni() -> bool:
    """Without these instructions, ONNX Runtime's sums of bytes can overflow, and gain little."""
    features = get_host_cpu_features()
    return bool(features.get("avx512vnni") or features.get("avxvnni"))
