"""Frees a YOLO-OBB graph from the one input shape that it was exported for.

That shape is written only into its reshapes and its tables of anchors. Without it, a chip is not
padded to a whole tile, and a scene's tiles can be chosen to overlap less.
"""

from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, NDArray
from onnx import helper, numpy_helper

from skewbox.model.boxes import Ints

_STRIDES = (8, 16, 32)


class UnknownLayoutError(Exception):
    """The graph uses its shape in some other way, so it must keep it."""


def free_shape(model: onnx.ModelProto, longest_side: int) -> None:
    """Afterwards it takes any batch, and sides that are multiples of 32 up to `longest_side`."""
    _Rewriter(model.graph, longest_side).rewrite()


class _Rewriter:
    def __init__(self, graph: onnx.GraphProto, longest_side: int) -> None:
        self._graph, self._longest_side = graph, longest_side
        self._dimensions = graph.input[0].type.tensor_type.shape.dim
        self._batch, _, *shape = (own.dim_value for own in self._dimensions)
        self._sides = {stride: np.array(shape) // stride for stride in _STRIDES}
        self._counts = [int(sides.prod()) for sides in self._sides.values()]
        self._stored = {own.name: own for own in graph.initializer} | {
            node.output[0]: node.attribute[0].t for node in graph.node if node.op_type == "Constant"
        }
        self._nodes: list[onnx.NodeProto] = []

    def rewrite(self) -> None:
        for node in self._graph.node:
            if node.op_type == "Reshape" and node.input[1] in self._stored:
                node.input[1] = self._free_target(self._value(node.input[1]))
                node.ClearField("attribute")
            for place, name in enumerate(node.input):
                if name in self._stored and self._stored[name].dims[-1:] == [sum(self._counts)]:
                    node.input[place] = self._free_table(self._value(name))
            self._nodes.append(node)
        read = {name for node in self._nodes for name in node.input}
        nodes = [own for own in self._nodes if own.op_type != "Constant" or own.output[0] in read]
        constants = [own for own in self._graph.initializer if own.name in read]
        for field in ("node", "initializer", "value_info"):
            self._graph.ClearField(field)
        self._graph.node.extend(nodes)
        self._graph.initializer.extend(constants)
        self._graph.output[0].type.tensor_type.ClearField("shape")
        for axis, name in ((0, "batch"), (2, "height"), (3, "width")):
            self._dimensions[axis].dim_param = name

    def _free_target(self, target: Ints) -> str:
        """Every reshape keeps positions last, either as a map's two sides or as one row."""
        if target[0] != self._batch:
            raise UnknownLayoutError
        for stride, sides in self._sides.items():
            if len(target) == 4 and (target[2:] == sides).all():
                parts = self._constant([0, target[1]]), self._map_sides(stride)
                return self._node("Concat", *parts, axis=0)
        if target[-1] not in (-1, *self._counts, sum(self._counts)) or -1 in target[:-1]:
            raise UnknownLayoutError
        return self._constant([0, *target[1:-1], -1])

    def _free_table(self, table: NDArray[Any]) -> str:
        """A value for each anchor of each level, cut from a map that is large enough for any."""
        levels = np.split(table, np.cumsum(self._counts[:-1]), axis=-1)
        rows = []
        for (stride, sides), level in zip(self._sides.items(), levels, strict=True):
            wide = _extended(level.reshape(*table.shape[:-1], *sides), self._longest_side // stride)
            window = self._constant([0, 0]), self._map_sides(stride), self._constant([-2, -1])
            cut = self._node("Slice", self._constant(wide, table.dtype), *window)
            rows.append(self._node("Reshape", cut, self._constant([*table.shape[:-1], -1])))
        return self._node("Concat", *rows, axis=-1)

    def _map_sides(self, stride: int) -> str:
        shape = self._node("Shape", self._graph.input[0].name)
        sides = self._node("Gather", shape, self._constant([2, 3]))
        return self._node("Div", sides, self._constant(stride))

    def _value(self, name: str) -> NDArray[Any]:
        return numpy_helper.to_array(self._stored[name])

    def _constant(self, values: ArrayLike, dtype: Any = np.int64) -> str:
        return self._node("Constant", value=numpy_helper.from_array(np.array(values, dtype)))

    def _node(self, kind: str, *inputs: str, **attributes: Any) -> str:
        output = f"free_shape.{len(self._nodes)}"
        self._nodes.append(helper.make_node(kind, inputs, [output], **attributes))
        return output


def _extended(level: NDArray[Any], side: int) -> NDArray[Any]:
    """Continues maps whose values rise evenly along rows and columns, as anchors' do."""
    height, width = level.shape[-2:]
    if min(height, width) < 2:
        raise UnknownLayoutError
    corner, steps = level[..., :1, :1], np.arange(max(side, height, width))
    down, across = level[..., 1:2, :1] - corner, level[..., :1, 1:2] - corner
    extended = corner + down * steps[:, None] + across * steps
    if not np.array_equal(extended[..., :height, :width], level):
        raise UnknownLayoutError
    return np.asarray(extended)
