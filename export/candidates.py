"""The ways to run a model, and where each keeps its engines."""

import hashlib
from contextlib import suppress
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from skewbox.export import gpu
from skewbox.export.runtimes.base import TwoStageRuntime
from skewbox.model.card import WEIGHTS_FILE, model_file, read_card
from skewbox.model.config import Precision, Record

# Fastest first, each with the modules that it needs and the extra that installs them.
_NEEDS = {
    "tensorrt": (("tensorrt", "triton", "torch", "timm", "onnxscript"), "tensorrt"),
    "cuda": (("triton", "torch", "timm"), "train"),
    "onnxruntime-cuda": ((), ""),
    "onnxruntime": ((), ""),
    "torch": (("torch", "timm"), "train"),
}
BACKENDS = tuple(_NEEDS)
GPU_BACKENDS = ("tensorrt", "cuda", "onnxruntime-cuda")
_DISTRIBUTIONS = ("skewbox", "torch", "triton", "tensorrt", "tensorrt-cu13", "onnxruntime-gpu")


class Candidate(Record):
    backend: str
    precision: Precision
    # For TensorRT: our plugins, or else the nodes' stock bodies.
    plugins: bool = True

    def __str__(self) -> str:
        return f"{self.backend} {self.precision}{'' if self.plugins else ' without plugins'}"

    def obstacle(self) -> str | None:
        """Why this cannot even be tried here."""
        modules, extra = _NEEDS[self.backend]
        if missing := [module for module in modules if find_spec(module) is None]:
            return f"it needs {missing[0]}; install the {extra} extra: pip install '.[{extra}]'"
        if self.backend in GPU_BACKENDS and gpu.gpu_identity() is None:
            return "no NVIDIA GPU was found"
        if self.precision not in precisions_of(self.backend):
            return "it runs only in fp32"
        return None

    def cache_folder(self, root: Path, model: Path) -> Path:
        """An engine is good only for one GPU, one set of libraries and one model."""
        machine = [gpu.gpu_identity()]
        for name in _DISTRIBUTIONS:
            with suppress(metadata.PackageNotFoundError):
                machine.append(f"{name} {metadata.version(name)}")
        with model_file(model, WEIGHTS_FILE).open("rb") as weights:
            digest = hashlib.file_digest(weights, "sha256")
        digest.update(read_card(model).model_dump_json(include={"detector", "tile_sides"}).encode())
        name = f"{digest.hexdigest()[:16]}-{str(self).replace(' ', '-')}"
        return root / hashlib.sha256(repr(machine).encode()).hexdigest()[:16] / name

    def open(self, model: Path, engines: Path) -> TwoStageRuntime:
        """Each backend is imported only here, so that it needs only its own libraries."""
        if self.backend == "tensorrt":
            from skewbox.export.runtimes.trt_engines import TensorRtRuntime

            return TensorRtRuntime(model, self.precision, engines)
        if self.backend == "cuda":
            from skewbox.export.runtimes.cuda_graphs import CudaGraphRuntime

            return CudaGraphRuntime(model, self.precision)
        if self.backend == "onnxruntime-cuda":
            from skewbox.export.runtimes.onnx_cuda import OnnxCudaRuntime

            return OnnxCudaRuntime(model)
        if self.backend == "torch":
            from skewbox.export.runtimes.pytorch import TorchRuntime

            return TorchRuntime(model, self.precision)
        from skewbox.export.runtimes.onnx_cpu import OnnxCpuRuntime

        return OnnxCpuRuntime(model)


def precisions_of(backend: str) -> tuple[Precision, ...]:
    return ("fp32",) if backend.startswith("onnxruntime") else ("fp32", "fp16")


def candidates_for(backend: str, precision: Precision) -> list[Candidate]:
    plugin_choices = (True, False) if backend == "tensorrt" else (True,)
    return [Candidate(backend=backend, precision=precision, plugins=p) for p in plugin_choices]
