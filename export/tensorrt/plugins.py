"""`FftFilter` and `RotatedRoiAlign` as `IPluginV3` plugins, over the Triton kernels."""

import ctypes
import functools
import math
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any, ClassVar, Self

import numpy as np
import tensorrt as trt
import torch
from torch import Tensor

from skewbox.export.names import DOMAIN, PLUGIN_VERSION
from skewbox.export.tensorrt import TORCH_TYPES
from skewbox.model.errors import BackendError
from skewbox.model.ops.roi_align import RoiGrid
from skewbox.model.ops.triton_kernels import launch_fft_filter, launch_roi_align

_FIELD_TYPES: dict[type, tuple[type, Any]] = {
    int: (np.int64, trt.PluginFieldType.INT64),
    float: (np.float32, trt.PluginFieldType.FLOAT32),
}


class _Fields:
    """A `PluginFieldCollection`, with the arrays that it only points to."""

    def __init__(self, kinds: Mapping[str, type], values: Mapping[str, float]) -> None:
        self._arrays: list[np.ndarray] = [
            np.array([values.get(name, 0)], _FIELD_TYPES[kinds[name]][0]) for name in kinds
        ]
        self._fields = [
            trt.PluginField(name, array, _FIELD_TYPES[kinds[name]][1])
            for name, array in zip(kinds, self._arrays, strict=True)
        ]
        self.collection = trt.PluginFieldCollection(self._fields)


class Plugin(trt.IPluginV3, trt.IPluginV3OneCore, trt.IPluginV3OneBuild, trt.IPluginV3OneRuntime):
    """A plugin with one output, of its first input's type, and no state but its fields."""

    NAME: ClassVar[str]
    FIELDS: ClassVar[Mapping[str, type]]
    # The types that each input may have.
    INPUT_TYPES: ClassVar[Sequence[Sequence[Any]]]

    def __init__(self, values: Mapping[str, Any], device: str) -> None:
        trt.IPluginV3.__init__(self)
        trt.IPluginV3OneCore.__init__(self)
        trt.IPluginV3OneBuild.__init__(self)
        trt.IPluginV3OneRuntime.__init__(self)
        self.plugin_name, self.plugin_version, self.plugin_namespace = (
            self.NAME,
            PLUGIN_VERSION,
            DOMAIN,
        )
        self.num_outputs = 1
        self.values, self.device = values, device
        self._fields = _Fields(self.FIELDS, values)

    def launch(self, *tensors: Tensor) -> None:
        """Takes the inputs and then the output."""
        raise NotImplementedError

    def enqueue(
        self,
        input_desc: Sequence[Any],
        output_desc: Sequence[Any],
        inputs: Sequence[int],
        outputs: Sequence[int],
        workspace: int,
        stream: int,
    ) -> None:
        buffers = zip([*input_desc, *output_desc], [*inputs, *outputs], strict=True)
        with self._on(stream), torch.no_grad():
            self.launch(*(self._borrow(description, address) for description, address in buffers))

    def _on(self, stream: int) -> Any:
        if self.device != "cuda":
            return nullcontext()
        return torch.cuda.stream(
            torch.cuda.ExternalStream(stream) if stream else torch.cuda.default_stream()
        )

    def _borrow(self, description: Any, address: int) -> Tensor:
        """Wraps tensorRT's own buffer as a tensor, without a copy."""
        shape, dtype = tuple(description.dims), TORCH_TYPES[description.type]
        size = math.prod(shape) * dtype.itemsize
        if self.device == "cuda":
            interface = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}
            raw = torch.as_tensor(
                SimpleNamespace(__cuda_array_interface__=interface), device="cuda"
            )
        else:
            raw = torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=torch.uint8)
        return raw.view(dtype).view(shape)

    def supports_format_combination(self, pos: int, in_out: Sequence[Any], num_inputs: int) -> bool:
        allowed = self.INPUT_TYPES[pos] if pos < num_inputs else [in_out[0].desc.type]
        own = in_out[pos].desc
        return bool(own.format == trt.TensorFormat.LINEAR and own.type in allowed)

    def get_output_data_types(self, input_types: Sequence[Any]) -> list[Any]:
        return [input_types[0]]

    def get_fields_to_serialize(self) -> Any:
        return self._fields.collection

    def get_capability_interface(self, kind: Any) -> Self:
        return self

    def clone(self) -> Self:
        return type(self)(self.values, self.device)

    def attach_to_context(self, resource_context: Any) -> Self:
        return self.clone()

    def configure_plugin(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        """Does nothing, since shapes are read at each `enqueue`."""

    def on_shape_change(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        """Does nothing, since shapes are read at each `enqueue`."""

    def set_tactic(self, tactic: int) -> None:
        """Does nothing, since there is only the default tactic."""


class FftFilterPlugin(Plugin):
    NAME = "FftFilter"
    FIELDS: ClassVar[Mapping[str, type]] = {}
    INPUT_TYPES = ((trt.DataType.FLOAT,),) * 3

    def get_output_shapes(
        self, inputs: Sequence[Any], shape_inputs: Sequence[Any], builder: Any
    ) -> list[Any]:
        return [trt.DimsExprs(inputs[0])]

    def launch(self, *tensors: Tensor) -> None:
        launch_fft_filter(*tensors)


class RotatedRoiAlignPlugin(Plugin):
    NAME = "RotatedRoiAlign"
    FIELDS = RoiGrid.__annotations__
    INPUT_TYPES = (
        (trt.DataType.FLOAT, trt.DataType.HALF),
        (trt.DataType.FLOAT,),
        (trt.DataType.INT64,),
    )

    def get_output_shapes(
        self, inputs: Sequence[Any], shape_inputs: Sequence[Any], builder: Any
    ) -> list[Any]:
        table, rois, cells = inputs[0], inputs[1], builder.constant(self.values["size"] ** 2)
        return [trt.DimsExprs([rois[0], rois[1], cells, table[2]])]

    def launch(self, *tensors: Tensor) -> None:
        table, rois, tile_shape, pooled = tensors
        launch_roi_align(table, rois, tile_shape, pooled, RoiGrid(**self.values))


class Creator(trt.IPluginCreatorV3One):
    """Makes a plugin from a node's attributes, or from the fields that an engine stored."""

    def __init__(self, kind: type[Plugin], device: str = "cuda") -> None:
        """The "cpu" device takes host pointers, for Triton's interpreter."""
        trt.IPluginCreatorV3One.__init__(self)
        self.name, self.plugin_version, self.plugin_namespace = kind.NAME, PLUGIN_VERSION, DOMAIN
        self._kind, self._device, self._fields = kind, device, _Fields(kind.FIELDS, {})
        self.field_names = self._fields.collection

    def create_plugin(self, name: str, fields: Any, phase: Any) -> Plugin:
        given = {field.name: field for field in fields}
        values = {key: kind(given[key].data[0]) for key, kind in self._kind.FIELDS.items()}
        return self._kind(values, self._device)


@functools.cache
def register_plugins() -> list[Creator]:
    """Registers the plugins, which parsing a graph then takes in place of its stock bodies."""
    creators = [Creator(FftFilterPlugin), Creator(RotatedRoiAlignPlugin)]
    for creator in creators:
        if not trt.get_plugin_registry().register_creator(creator, DOMAIN):
            raise BackendError(f"TensorRT did not accept the plugin {creator.name}")
    return creators
