"""Static quantisation's parts: calibration statistics, integer weights and integer operators."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import onnx
from numpy.typing import ArrayLike, NDArray

from skewbox.model.onnx_runtime import onnxruntime
from skewbox.model.structures.boxes import Floats, Pixels

# A range holds every value of this share of the tiles. The rarest peaks are clipped.
_SHARE_OF_TILES = 0.6

PIXELS_A_GROUP = 4

CONTRIB = "com.microsoft"
_TO_CHANNELS_LAST, _TO_CHANNELS_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)


@dataclass(frozen=True)
class CalibrationStatistics:
    """The values that one map takes on typical tiles, by channel."""

    # (tiles, channels).
    lows: Floats
    highs: Floats
    mean: Floats

    @property
    def reach(self) -> Floats:
        return np.maximum(-self.lows, self.highs).max(axis=0)

    def range(self, divisors: Floats) -> tuple[float, float]:
        """One range for all channels, once each is divided. It includes zero, which pads."""
        low = np.quantile((self.lows / divisors).min(axis=1), 1 - _SHARE_OF_TILES)
        high = np.quantile((self.highs / divisors).max(axis=1), _SHARE_OF_TILES)
        return min(float(low), 0.0), max(float(high), 1e-6)


def measure(
    model: onnx.ModelProto, names: Sequence[str], tiles: Iterable[Pixels]
) -> dict[str, CalibrationStatistics]:
    """The spread of each named (B, C, H, W) map."""
    probed = onnx.ModelProto()
    probed.CopyFrom(model)
    probed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    session = onnxruntime.InferenceSession(
        probed.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
    seen: dict[str, list[list[Floats]]] = {name: [] for name in names}
    for tile in tiles:
        for name, values in zip(names, session.run(names, {"tiles": tile[None]}), strict=True):
            flat = values.reshape(values.shape[1], -1)
            seen[name].append([flat.min(axis=1), flat.max(axis=1), flat.mean(axis=1)])
    spreads = {}
    for name, rows in seen.items():
        lows, highs, means = np.moveaxis(np.array(rows, np.float64), 1, 0)
        spreads[name] = CalibrationStatistics(lows, highs, means.mean(axis=0))
    return spreads


@dataclass(frozen=True)
class Kernel:
    # (outputs, inputs of a group, rows, columns).
    weight: Floats
    bias: Floats
    groups: int
    strides: tuple[int, ...]
    # Top, left, bottom, right.
    pads: tuple[int, ...]

    def by_input(self, values: Floats) -> Floats:
        """One value for each input channel, shaped to multiply the weights."""
        grouped = values.reshape(self.groups, -1)
        return np.repeat(grouped, len(self.weight) // self.groups, axis=0)[..., None, None]

    def rescaled(self, inputs: Floats, outputs: Floats) -> "Kernel":
        """Returns the kernel for maps whose channels are stored divided by these."""
        weight = self.weight * self.by_input(inputs) / outputs[:, None, None, None]
        return replace(self, weight=weight, bias=self.bias / outputs)

    def rounded(self, input_mean: Floats) -> tuple[NDArray[np.int8], Floats, Floats]:
        """Integers, each output's step, and a bias that cancels the rounding's mean effect."""
        reach = np.abs(self.weight).max(axis=(1, 2, 3))
        if self.weight.shape[1] > 1:
            # Without VNNI, the products of two neighbouring channels are summed in 16 bits.
            pairs = self.weight[:, ::2] + self.weight[:, 1::2]
            reach = np.maximum(reach, np.abs(pairs).max(axis=(1, 2, 3)))
        # The floor keeps the bias of a dead channel within 32 bits.
        reach = np.maximum(reach, 1e-3 * np.abs(self.bias) + 1e-9)
        steps = reach[:, None, None, None] / 127
        integers = np.round(self.weight / steps)
        drift = ((integers * steps - self.weight) * self.by_input(input_mean)).sum(axis=(1, 2, 3))
        return integers.astype(np.int8), steps.ravel(), self.bias - drift


def for_packed_pixels(stem: Kernel) -> Kernel:
    """The same stride-2 stem, reading four pixels as twelve channels and writing two as one.

    Integer convolutions are several times slower on three channels, and neither view costs a copy.
    """
    outputs, channels, rows, columns = stem.weight.shape
    pad = stem.pads[1]
    before, after = -(-pad // PIXELS_A_GROUP), (columns + 1 - pad) // PIXELS_A_GROUP
    wide = np.zeros((2, outputs, channels, rows, (before + 1 + after) * PIXELS_A_GROUP))
    for half in range(2):
        start = before * PIXELS_A_GROUP - pad + 2 * half
        wide[half, ..., start : start + columns] = stem.weight
    packed = wide.reshape(2 * outputs, channels, rows, -1, PIXELS_A_GROUP).transpose(0, 4, 1, 2, 3)
    return Kernel(
        weight=packed.reshape(2 * outputs, PIXELS_A_GROUP * channels, rows, -1),
        bias=np.tile(stem.bias, 2),
        groups=1,
        strides=(2, 1),
        pads=(stem.pads[0], before, stem.pads[2], after),
    )


@dataclass(frozen=True)
class QuantisedTensor:
    """A (B, H, W, C) map whose real values are ``(byte − zero) · step · divisors``."""

    name: str
    step: float
    zero: int
    # One for each channel. They give a faint channel its share of the 256 levels.
    divisors: Floats
    mean: Floats

    @classmethod
    def fitted(cls, name: str, spread: CalibrationStatistics, divisors: Floats) -> Self:
        low, high = spread.range(divisors)
        step = (high - low) / 255
        return cls(f"{name}.bytes", step, round(-low / step), divisors, spread.mean)


class Writer:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def quantise(self, source: str, target: QuantisedTensor) -> None:
        moved = self._node("Transpose", [source], perm=_TO_CHANNELS_LAST)
        self._node("QuantizeLinear", [moved, *self._scaling(target)], target.name)

    def dequantise(self, source: QuantisedTensor, target: str) -> None:
        floats = self._node("DequantizeLinear", self._operand(source))
        self._node("Transpose", [floats], target, perm=_TO_CHANNELS_FIRST)

    def convolve(self, source: QuantisedTensor, kernel: Kernel, target: QuantisedTensor) -> None:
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

    def project(self, source: QuantisedTensor, kernel: Kernel, target: str) -> None:
        """A 1×1 convolution with float outputs, for scores and offsets, which bytes would blur."""
        kernel = kernel.rescaled(source.divisors, np.ones(len(kernel.bias)))
        integers, steps, bias = kernel.rounded(source.mean / source.divisors)
        name, step, zero = self._operand(source)
        matrix = self._constant(integers[..., 0, 0].T, np.int8)
        inputs = [name, matrix, step, self._constant(steps), zero, "", self._constant(bias)]
        product = self._node("MatMulIntegerToFloat", inputs, domain=CONTRIB)
        self._node("Transpose", [product], target, perm=_TO_CHANNELS_FIRST)

    def add(self, first: QuantisedTensor, second: QuantisedTensor, target: QuantisedTensor) -> None:
        inputs = [*self._operand(first), *self._operand(second), *self._scaling(target)]
        self._node("QLinearAdd", inputs, target.name, CONTRIB)

    def double(self, source: QuantisedTensor, name: str) -> QuantisedTensor:
        """Upsamples by two copies, which are much quicker than a nearest-neighbour Resize."""
        channels = len(source.divisors)
        wide = self._node("Concat", [source.name] * 2, axis=3)
        wide = self.reshape(wide, [0, 0, -1, channels])
        rows = self._node("Unsqueeze", [wide, self._constant([2], np.int64)])
        sides = self._node("Shape", [wide], start=2)
        shape = self._node("Concat", [self._constant([0, -1], np.int64), sides], axis=0)
        tall = self._node("Concat", [rows] * 2, axis=2)
        return replace(source, name=self._node("Reshape", [tall, shape], f"{name}.bytes"))

    def pool(
        self, source: QuantisedTensor, name: str, attributes: dict[str, Any]
    ) -> QuantisedTensor:
        shape = {key: attributes[key] for key in ("kernel_shape", "strides", "pads")}
        pooled = self._node("NhwcMaxPool", [source.name], f"{name}.bytes", CONTRIB, **shape)
        return replace(source, name=pooled)

    def count_above(self, sources: list[str], floor: float, spare: int, most: int) -> str:
        """Counts the most values above `floor` in any row of (B, N) tensors, and adds `spare`."""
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

    def _operand(self, source: QuantisedTensor) -> list[str]:
        return [source.name, *self._scaling(source)]

    def _scaling(self, source: QuantisedTensor) -> list[str]:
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
