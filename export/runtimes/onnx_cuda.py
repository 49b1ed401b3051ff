"""ONNX Runtime's CUDA provider: a GPU backend that needs no torch, but CUDA 13 and cuDNN 9."""

from pathlib import Path
from typing import Any

from skewbox.export.runtimes.base import TileResult
from skewbox.export.runtimes.onnx_cpu import OnnxCpuRuntime, native
from skewbox.model.boxes import Pixels
from skewbox.model.errors import BackendError, DeviceLostError

_PROVIDER = "CUDAExecutionProvider"
_OUT_OF_MEMORY = ("Failed to allocate memory", "out of memory", "ALLOC_FAILED")


class OnnxCudaRuntime(OnnxCpuRuntime):
    backend = "onnxruntime-cuda"
    providers = ((_PROVIDER, {"use_tf32": "0", "cudnn_conv_algo_search": "HEURISTIC"}),)

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.streams = min(self.streams, 2)

    def detect(self, tiles: Pixels) -> list[TileResult]:
        try:
            return super().detect(tiles)
        except (native.Fail, native.EPFail, native.RuntimeException) as error:
            if any(sign in str(error) for sign in _OUT_OF_MEMORY):
                raise BackendError("the GPU has too little free memory for one tile") from error
            raise DeviceLostError(f"the GPU failed: {str(error).splitlines()[0]}") from error

    def _session(self, path: Path, **dimensions: int) -> Any:
        session = super()._session(path, **dimensions)
        # Left alone, it falls back to the CPU, at the start or after an error, and only logs that.
        if _PROVIDER not in session.get_providers():
            raise BackendError("its CUDA provider did not start; it needs CUDA 13 and cuDNN 9")
        session.disable_fallback()
        return session
