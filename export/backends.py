"""The table of backends: what each needs and offers, and where it keeps its engines."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from skewbox.export import hardware
from skewbox.export.runtimes.base import BaseRuntime
from skewbox.model.config import Precision, Record
from skewbox.model.host import how_to_install
from skewbox.model.store.card import (
    WEIGHTS_FILE,
    YOLO_FILE,
    ModelCard,
    model_file,
    read_card,
)

_DISTRIBUTIONS = ("skewbox", "torch", "triton", "tensorrt", "tensorrt-cu13", "onnxruntime-gpu")


@dataclass(frozen=True)
class Backend:
    """What one backend needs and offers."""

    # Takes a model folder, a precision and a folder of engines. Each imports its libraries only
    # when it is called, so that no backend needs another's.
    open: Callable[[Path, Precision, Path], BaseRuntime]
    # The last is the one that `auto` takes, if the card shows that it costs little.
    precisions: tuple[Precision, ...]
    on_gpu: bool = False
    runs_yolo: bool = False
    # The modules that it imports, and the extra that installs them.
    modules: tuple[str, ...] = ()
    extra: str = ""
    # Whether it is tried with our plugins, and then without.
    has_plugins: bool = False


def _open_tensorrt(model: Path, precision: Precision, engines: Path) -> BaseRuntime:
    from skewbox.export.runtimes.tensorrt import TensorRtRuntime

    return TensorRtRuntime(model, precision, engines)


def _open_torch(model: Path, precision: Precision, engines: Path, cuda: bool) -> BaseRuntime:
    from skewbox.export.runtimes.pytorch import CudaGraphRuntime, TorchRuntime

    return (CudaGraphRuntime if cuda else TorchRuntime)(model, precision)


def _open_onnx(model: Path, precision: Precision, engines: Path, cuda: bool) -> BaseRuntime:
    from skewbox.export.runtimes import onnx, yolo

    if (card := read_card(model)).yolo:
        return yolo.YoloRuntime(model, card, onnx.CudaSessions() if cuda else onnx.Sessions())
    return onnx.OnnxCudaRuntime(model) if cuda else onnx.OnnxCpuRuntime(model, precision)


# Fastest first.
BACKENDS = {
    "tensorrt": Backend(
        _open_tensorrt,
        ("fp32", "fp16"),
        on_gpu=True,
        modules=("tensorrt", "triton", "torch", "timm", "onnxscript"),
        extra="tensorrt",
        has_plugins=True,
    ),
    "cuda": Backend(
        partial(_open_torch, cuda=True),
        ("fp32", "fp16"),
        on_gpu=True,
        modules=("triton", "torch", "timm"),
        extra="train",
    ),
    "onnxruntime-cuda": Backend(
        partial(_open_onnx, cuda=True), ("fp32",), on_gpu=True, runs_yolo=True
    ),
    "onnxruntime": Backend(partial(_open_onnx, cuda=False), ("fp32", "int8"), runs_yolo=True),
    # Half precision is no faster on a CPU.
    "torch": Backend(
        partial(_open_torch, cuda=False), ("fp16", "fp32"), modules=("torch", "timm"), extra="train"
    ),
}


class BackendSpec(Record):
    backend: str
    precision: Precision
    # For TensorRT: our plugins, or else the nodes' stock bodies.
    plugins: bool = True

    def __str__(self) -> str:
        return f"{self.backend} {self.precision}{'' if self.plugins else ' without plugins'}"

    def blocked_reason(self, card: ModelCard) -> str | None:
        """Why this cannot even be tried here."""
        if self.backend not in backends_for(card):
            return f"{card.name} is a YOLO graph, which needs {' or '.join(backends_for(card))}"
        backend = BACKENDS[self.backend]
        if missing := [module for module in backend.modules if find_spec(module) is None]:
            return f"it needs {missing[0]}; {how_to_install(backend.extra)}"
        if backend.on_gpu and hardware.gpu_identity() is None:
            return "no NVIDIA GPU was found"
        if self.precision not in backend.precisions:
            return f"it runs only in {' or '.join(backend.precisions)}"
        if self.precision == "int8" and card.yolo:
            return f"{card.name} is a YOLO graph, which runs only as it was exported"
        return hardware.int8_blocked_reason(card) if self.precision == "int8" else None

    def cache_folder(self, root: Path, model: Path) -> Path:
        """Names the folder of its engines, which suit one GPU, set of libraries and model."""
        machine = [hardware.gpu_identity()]
        for name in _DISTRIBUTIONS:
            with suppress(metadata.PackageNotFoundError):
                machine.append(f"{name} {metadata.version(name)}")
        card = read_card(model)
        weights_file = YOLO_FILE if card.yolo else WEIGHTS_FILE
        with model_file(model, weights_file).open("rb") as weights:
            digest = hashlib.file_digest(weights, "sha256")
        digest.update(card.model_dump_json(include={"detector", "yolo", "tile_sides"}).encode())
        name = f"{digest.hexdigest()[:16]}-{str(self).replace(' ', '-')}"
        return root / hashlib.sha256(repr(machine).encode()).hexdigest()[:16] / name

    def open(self, model: Path, engines: Path) -> BaseRuntime:
        return BACKENDS[self.backend].open(model, self.precision, engines)


def backends_for(card: ModelCard) -> list[str]:
    return [name for name, backend in BACKENDS.items() if backend.runs_yolo or not card.yolo]


def specs_for(backend: str, precision: Precision) -> list[BackendSpec]:
    plugin_choices = (True, False) if BACKENDS[backend].has_plugins else (True,)
    return [BackendSpec(backend=backend, precision=precision, plugins=p) for p in plugin_choices]
