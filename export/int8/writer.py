"""Writes ONNX Runtime's integer operators, on channels-last maps."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import onnx
from numpy.typing import ArrayLike

from skewbox.export.int8.calibration import Spread
from skewbox.export.int8.kernels import Kernel
from skewbox.model.boxes import Floats

CONTRIB = "com.microsoft"
_TO_CHANNELS_LAST, _TO_CHANNELS_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)


@dataclass(frozen=True)
class ByteMap:
    """A (B, H, W, C) map whose real values are ``(byte − zero) · step · divisors``."""

    name: str
    step: float
    zero: int
    # One for each channel. They give a faint channel its share of the 256 levels.
    divisors: Floats
    mean: Floats

    @classmethod
    def fitted(cls, name: str, spread: Spread, divisors: Floats) -> Self:
        low, high = spread.range(divisors)
        step = (high - low) / 255
        return cls(f"{name}.bytes", step, round(-low / step), divisors, spread.mean)


class Writer:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def quantise(self, source: str, target: ByteMap) -> None:
        moved = self._node("Transpose", [source], perm=_TO_CHANNELS_LAST)
        self._node("QuantizeLinear", [moved, *self._scaling(target)], target.name)

    def dequantise(self, source: ByteMap, target: str) -> None:
        floats = self._node("DequantizeLinear", self._operand(source))
        self._node("Transpose", [floats], target, perm=_TO_CHANNELS_FIRST)

    def convolve(self, source: ByteMap, kernel: Kernel, target: ByteMap) -> None:
        """A ReLU or ReLU6 that follows costs nothing: the target's range does the clipping."""
        kernel = kernel.rescaled(source.divisors, target.divisors)
        integers, steps, bias = kernel.rounded(source.mean / source.divisors)
        inputs = [
            *self._operand(source),
            self._constant(integers, np.int8),
            self._constant(steps, np.float32),
            self._constant(np.zeros(len(steps)), np.int8),
            *self._scaling(target),
            self._constant(np.round(bias / steps / source.step).clip(-(2**30), 2**30), np.int32),
        ]
        shape = {"strides": kernel.strides, "pads": kernel.pads, "group": kernel.groups}
        self._node("QLinearConv", inputs, target.name, CONTRIB, channels_last=1, **shape)

    def project(self, source: ByteMap, kernel: Kernel, target: str) -> None:
        """A 1×1 convolution with float outputs, for scores and offsets, which bytes would blur."""
        kernel = kernel.rescaled(source.divisors, np.ones(len(kernel.bias)))
        integers, steps, bias = kernel.rounded(source.mean / source.divisors)
        name, step, zero = self._operand(source)
        matrix = self._constant(integers[..., 0, 0].T, np.int8)
        inputs = [name, matrix, step, self._constant(steps), zero, "", self._constant(bias)]
        product = self._node("MatMulIntegerToFloat", inputs, domain=CONTRIB)
        self._node("Transpose", [product], target, perm=_TO_CHANNELS_FIRST)

    def add(self, first: ByteMap, second: ByteMap, target: ByteMap) -> None:
        inputs = [*self._operand(first), *self._operand(second), *self._scaling(target)]
        self._node("QLinearAdd", inputs, target.name, CONTRIB)

    def double(self, source: ByteMap, name: str) -> ByteMap:
        """Nearest upsampling as two copies, which are much quicker than Resize."""
        channels = len(source.divisors)
        wide = self._node("Concat", [source.name] * 2, axis=3)
        wide = self.reshape(wide, [0, 0, -1, channels])
        rows = self._node("Unsqueeze", [wide, self._constant([2], np.int64)])
        sides = self._node("Shape", [wide], start=2)
        shape = self._node("Concat", [self._constant([0, -1], np.int64), sides], axis=0)
        tall = self._node("Concat", [rows] * 2, axis=2)
        return replace(source, name=self._node("Reshape", [tall, shape], f"{name}.bytes"))

    def pool(self, source: ByteMap, name: str, attributes: dict[str, Any]) -> ByteMap:
        shape = {key: attributes[key] for key in ("kernel_shape", "strides", "pads")}
        pooled = self._node("NhwcMaxPool", [source.name], f"{name}.bytes", CONTRIB, **shape)
        return replace(source, name=pooled)

    def count_above(self, sources: list[str], floor: float, spare: int, most: int) -> str:
        """`spare` more than the most values above `floor` in any row of (B, N) tensors."""
        counts, rows = [], self._constant([1], np.int64)
        for source in sources:
            above = self._node("Greater", [source, self._constant(floor)])
            ones = self._node("Cast", [above], to=onnx.TensorProto.INT32)
            counts.append(self._node("ReduceSum", [ones, rows], keepdims=0))
        greatest = self._node("ReduceMax", [self._node("Concat", counts, axis=0)])
        count = self._node("Cast", [greatest], to=onnx.TensorProto.INT64)
        count = self._node("Add", [count, self._constant([spare], np.int64)])
        return self._node("Min", [count, self._constant([most], np.int64)])

    def reshape(self, source: str, shape: list[int], target: str | None = None) -> str:
        return self._node("Reshape", [source, self._constant(shape, np.int64)], target)

    def _operand(self, source: ByteMap) -> list[str]:
        return [source.name, *self._scaling(source)]

    def _scaling(self, source: ByteMap) -> list[str]:
        return [self._constant(source.step), self._constant(source.zero, np.uint8)]

    def _constant(self, values: ArrayLike, dtype: type = np.float32) -> str:
        name = f"int8.constant{len(self.constants)}"
        self.constants.append(onnx.numpy_helper.from_array(np.array(values, dtype), name))
        return name

    def _node(
        self, kind: str, inputs: list[str], output: str | None = None, domain: str = "", **more: Any
    ) -> str:
        output = output or f"int8.value{len(self.nodes)}"
        self.nodes.append(onnx.helper.make_node(kind, inputs, [output], domain=domain, **more))
        return output
