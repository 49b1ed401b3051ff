"""The ways to run a model, and where each keeps its engines."""

import hashlib
from contextlib import suppress
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from skewbox.export import cpu, gpu
from skewbox.export.runtimes.base import BaseRuntime
from skewbox.model.card import WEIGHTS_FILE, YOLO_FILE, ModelCard, YoloCard, model_file, read_card
from skewbox.model.config import Precision, Record
from skewbox.model.extras import how_to_install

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

    def obstacle(self, card: ModelCard) -> str | None:
        """Why this cannot even be tried here."""
        if self.backend not in backends_for(card):
            return f"{card.name} is a YOLO graph, which needs {' or '.join(backends_for(card))}"
        modules, extra = _NEEDS[self.backend]
        if missing := [module for module in modules if find_spec(module) is None]:
            return f"it needs {missing[0]}; {how_to_install(extra)}"
        if self.backend in GPU_BACKENDS and gpu.gpu_identity() is None:
            return "no NVIDIA GPU was found"
        if self.precision not in precisions_of(self.backend):
            return f"it runs only in {' or '.join(precisions_of(self.backend))}"
        if self.precision == "int8" and isinstance(card, YoloCard):
            return f"{card.name} is a YOLO graph, which runs only as it was exported"
        return cpu.int8_obstacle(card) if self.precision == "int8" else None

    def cache_folder(self, root: Path, model: Path) -> Path:
        """An engine is good only for one GPU, one set of libraries and one model."""
        machine = [gpu.gpu_identity()]
        for name in _DISTRIBUTIONS:
            with suppress(metadata.PackageNotFoundError):
                machine.append(f"{name} {metadata.version(name)}")
        card = read_card(model)
        weights_file = YOLO_FILE if isinstance(card, YoloCard) else WEIGHTS_FILE
        with model_file(model, weights_file).open("rb") as weights:
            digest = hashlib.file_digest(weights, "sha256")
        digest.update(card.model_dump_json(include={"detector", "yolo", "tile_sides"}).encode())
        name = f"{digest.hexdigest()[:16]}-{str(self).replace(' ', '-')}"
        return root / hashlib.sha256(repr(machine).encode()).hexdigest()[:16] / name

    def open(self, model: Path, engines: Path) -> BaseRuntime:
        """Each backend is imported only here, so that it needs only its own libraries."""
        if self.backend == "tensorrt":
            from skewbox.export.runtimes.trt_engines import TensorRtRuntime

            return TensorRtRuntime(model, self.precision, engines)
        if self.backend == "cuda":
            from skewbox.export.runtimes.cuda_graphs import CudaGraphRuntime

            return CudaGraphRuntime(model, self.precision)
        if self.backend == "torch":
            from skewbox.export.runtimes.pytorch import TorchRuntime

            return TorchRuntime(model, self.precision)
        from skewbox.export.runtimes.onnx_cpu import OnnxCpuRuntime
        from skewbox.export.runtimes.onnx_cuda import CudaSessions, OnnxCudaRuntime
        from skewbox.export.runtimes.sessions import Sessions
        from skewbox.export.runtimes.yolo import YoloRuntime

        on_gpu = self.backend == "onnxruntime-cuda"
        if isinstance(card := read_card(model), YoloCard):
            return YoloRuntime(model, card, CudaSessions() if on_gpu else Sessions())
        return OnnxCudaRuntime(model) if on_gpu else OnnxCpuRuntime(model, self.precision)


def backends_for(card: ModelCard) -> tuple[str, ...]:
    return ("onnxruntime-cuda", "onnxruntime") if isinstance(card, YoloCard) else BACKENDS


def precisions_of(backend: str) -> tuple[Precision, ...]:
    if backend == "onnxruntime":
        return "fp32", "int8"
    return ("fp32",) if backend == "onnxruntime-cuda" else ("fp32", "fp16")


def candidates_for(backend: str, precision: Precision) -> list[Candidate]:
    plugin_choices = (True, False) if backend == "tensorrt" else (True,)
    return [Candidate(backend=backend, precision=precision, plugins=p) for p in plugin_choices]
