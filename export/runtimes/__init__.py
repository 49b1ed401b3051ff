"""One small file for each backend, and the choice between them."""

from pathlib import Path

from skewbox.export.runtimes.base import Runtime
from skewbox.model.errors import BackendError

BACKENDS = ("auto", "onnxruntime", "torch")
PRECISIONS = ("auto", "fp32")


def check_precision(precision: str) -> None:
    if precision not in PRECISIONS:
        raise BackendError(f"precision {precision} is not available; use {' or '.join(PRECISIONS)}")


def load_runtime(folder: Path, backend: str = "auto", precision: str = "auto") -> Runtime:
    if backend not in BACKENDS:
        raise BackendError(f"backend {backend} is not available; use one of {', '.join(BACKENDS)}")
    check_precision(precision)
    # Imported here, so that each backend needs only its own libraries.
    if backend == "torch":
        from skewbox.export.runtimes.pytorch import TorchRuntime

        return TorchRuntime(folder)
    from skewbox.export.runtimes.onnx_cpu import OnnxCpuRuntime

    return OnnxCpuRuntime(folder)
