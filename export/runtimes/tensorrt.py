"""TensorRT engines for the trunk and the head, on torch's streams and memory."""

from collections.abc import Sequence
from pathlib import Path

import tensorrt as trt
import torch
from torch import Tensor

from skewbox.export.names import ENGINE_FILES, HEAD_OUTPUTS, TRUNK_OUTPUTS
from skewbox.export.runtimes.pytorch import DeviceRuntime
from skewbox.export.tensorrt import LOGGER, TORCH_TYPES
from skewbox.export.tensorrt.plugins import register_plugins
from skewbox.model.config import Precision
from skewbox.model.errors import BackendError
from skewbox.model.store.card import read_card


class Engine:
    def __init__(self, runtime: trt.Runtime, plan: Path) -> None:
        self._engine = runtime.deserialize_cuda_engine(plan.read_bytes())
        if self._engine is None:
            raise BackendError(f"TensorRT could not load {plan}")
        # Working memory comes from torch, so that it follows the batch size.
        strategy = trt.ExecutionContextAllocationStrategy.USER_MANAGED
        self._context = self._engine.create_execution_context(strategy)
        if self._context is None:
            raise BackendError(f"TensorRT could not start {plan}")

    def run(self, inputs: dict[str, Tensor], outputs: Sequence[str]) -> list[Tensor]:
        """Enqueues on the current stream, whose order makes it safe to free the working memory."""
        context, device = self._context, next(iter(inputs.values())).device
        tensors = {name: tensor.contiguous() for name, tensor in inputs.items()}
        for name, tensor in tensors.items():
            if not context.set_input_shape(name, tuple(tensor.shape)):
                raise BackendError(
                    f"the engine was not built for {name} of shape {tuple(tensor.shape)}"
                )
        for name in outputs:
            dtype = TORCH_TYPES[self._engine.get_tensor_dtype(name)]
            tensors[name] = torch.empty(
                tuple(context.get_tensor_shape(name)), dtype=dtype, device=device
            )
        for name, tensor in tensors.items():
            context.set_tensor_address(name, tensor.data_ptr())
        size = context.update_device_memory_size_for_shapes()
        working = torch.empty(size, dtype=torch.uint8, device=device)
        context.set_device_memory(working.data_ptr(), size)
        if not context.execute_async_v3(torch.cuda.current_stream().cuda_stream):
            raise BackendError("TensorRT could not run the engine; the log has its reason")
        return [tensors[name] for name in outputs]


class TensorRtRuntime(DeviceRuntime):
    backend = "tensorrt"

    def __init__(self, folder: Path, precision: Precision, engines: Path) -> None:
        super().__init__(read_card(folder), precision, torch.device("cuda"))
        register_plugins()
        self._runtime = trt.Runtime(LOGGER)
        self._trunk, self._head = (Engine(self._runtime, engines / name) for name in ENGINE_FILES)

    def trunk(self, tiles: Tensor) -> Sequence[Tensor]:
        return self._trunk.run({"tiles": tiles}, TRUNK_OUTPUTS)

    def head(self, pyramid: Tensor, rois: Tensor, tile_shape: Tensor) -> Sequence[Tensor]:
        return self._head.run(
            {"pyramid": pyramid, "rois": rois, "tile_shape": tile_shape}, HEAD_OUTPUTS
        )
