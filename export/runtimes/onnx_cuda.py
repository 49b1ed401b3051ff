"""ONNX Runtime's CUDA provider: a GPU backend that needs no torch, but CUDA 13 and cuDNN 9."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from skewbox.export.runtimes.onnx_cpu import OnnxCpuRuntime
from skewbox.export.runtimes.sessions import Sessions
from skewbox.model.errors import BackendError, DeviceLostError
from skewbox.model.onnx_runtime import native

_PROVIDER = "CUDAExecutionProvider"
_OUT_OF_MEMORY = ("Failed to allocate memory", "out of memory", "ALLOC_FAILED")


class CudaSessions(Sessions):
    backend = "onnxruntime-cuda"
    providers = ((_PROVIDER, {"use_tf32": "0", "cudnn_conv_algo_search": "HEURISTIC"}),)
    most_threads = 1

    def __init__(self) -> None:
        super().__init__()
        self.streams = min(self.streams, 2)

    def run(self, session: Any, inputs: Mapping[str, Any]) -> list[Any]:
        try:
            return super().run(session, inputs)
        except (native.Fail, native.EPFail, native.RuntimeException) as error:
            if any(sign in str(error) for sign in _OUT_OF_MEMORY):
                raise BackendError("the GPU has too little free memory for one tile") from error
            raise DeviceLostError(f"the GPU failed: {str(error).splitlines()[0]}") from error

    def open(self, path: Path, threads: int = 1, **dimensions: int) -> Any:
        session = super().open(path, threads, **dimensions)
        # Left alone, it falls back to the CPU, at the start or after an error, and only logs that.
        if _PROVIDER not in session.get_providers():
            raise BackendError("its CUDA provider did not start; it needs CUDA 13 and cuDNN 9")
        session.disable_fallback()
        return session


class OnnxCudaRuntime(OnnxCpuRuntime):
    sessions_type = CudaSessions

    def _rois_at_once(self) -> int:
        """Each run of the head uploads the pyramid, so there is only one."""
        return self.card.detector.selection.max_proposals
