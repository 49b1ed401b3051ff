"""Imports YOLO-OBB models that Ultralytics exported as ONNX, freed from their one input shape."""

import ast
import logging
import re
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, NDArray
from onnx import helper, numpy_helper

from skewbox.model.errors import ModelError
from skewbox.model.onnx_runtime import UNREADABLE, onnxruntime
from skewbox.model.store.card import (
    ROOMY_OVERLAP,
    ROOMY_TILE_SIDES,
    YOLO_FILE,
    ModelCard,
    YoloGraph,
    write_card,
)
from skewbox.model.store.importers import ImportOptions
from skewbox.model.structures.boxes import Ints

_STRIDES = (8, 16, 32)

_MIN_SCORE = 0.25
# A tile may be this many times as long as those that the model was exported for.
_MAX_GROWTH = 1.25
_LISTED_VALUES = 7
_PIXEL_TYPES: dict[str, Any] = {"tensor(float)": np.float32, "tensor(float16)": np.float16}

_log = logging.getLogger(__name__)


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


def import_yolo(source: Path, folder: Path, choices: ImportOptions) -> None:
    path = shutil.copyfile(source, folder / YOLO_FILE)
    try:
        card = _describe(path, source, choices)
    except UNREADABLE as error:
        reason = " ".join(str(error).replace(str(path), source.name).split())[:200]
        raise ModelError(f"{source} is damaged or cannot run; export it again: {reason}") from None
    except (KeyError, ValueError, SyntaxError, TypeError):
        raise ModelError(
            f"{source} is not a YOLO-OBB model as Ultralytics exports it, with its metadata; "
            "make one with 'yolo export format=onnx'"
        ) from None
    if card.yolo and card.yolo.output == "nms":
        _log.warning(
            "Its own NMS drops boxes below the conf that it was exported with (0.25 by default), "
            "whatever min_score says. An export without nms=True has no such limit, and no cap."
        )
    write_card(card, folder)


def _open(graph: Path | bytes) -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])


def _describe(path: Path, source: Path, choices: ImportOptions) -> ModelCard:
    session = _open(path)
    metadata = session.get_modelmeta().custom_metadata_map
    if metadata["task"] != "obb":
        raise ModelError(
            f"{source} is a YOLO {metadata['task']!r} model, which gives no oriented boxes; "
            "export one that was trained with task=obb"
        )
    names = ast.literal_eval(metadata["names"])
    classes = [str(names[index]) for index in range(len(names))]
    graph, shape = _probe(session, source, len(classes))
    # An export with its own NMS has the batch unrolled.
    if graph.shape and graph.output != "nms":
        graph = _freed(path, graph, shape)
    side = min(shape) if graph.shape else max(shape)
    # The description ends with the path of the data on its trainer's machine.
    data = re.search(r"trained on (?:.*[/\\])?(.+)", metadata.get("description", ""))
    return ModelCard(
        **choices.card_fields(source, len(classes), classes, metadata.get("license")),
        preset="yolo-obb",
        yolo=graph,
        tile_sides=_tile_sides(graph, side, int(metadata.get("stride", 32))),
        tile_overlap=min(ROOMY_OVERLAP, side // 5),
        min_score=_MIN_SCORE,
        training_data=f"{data[1] if data else 'not stated'}; imported from {source.name}",
    )


def _probe(session: Any, source: Path, class_count: int) -> tuple[YoloGraph, tuple[int, int]]:
    """Runs a blank tile, since a dynamic graph does not state its output's shape."""
    metadata, (images,) = session.get_modelmeta().custom_metadata_map, session.get_inputs()
    batch, channels, *shape = (size if isinstance(size, int) else None for size in images.shape)
    if channels not in (3, None) or metadata.get("channels", "3") != "3":
        raise ModelError(f"{source} does not take three bands; only RGB models can be imported")
    fixed: Any = None if None in shape else shape
    height, width = fixed or ast.literal_eval(metadata["imgsz"])
    blank = np.zeros((batch or 1, 3, height, width), _PIXEL_TYPES[images.type])
    ((first, *_),) = session.run(None, {images.name: blank})
    rows, columns = first.shape
    if columns == _LISTED_VALUES:
        has_nms = ast.literal_eval(metadata.get("args", "{}")).get("nms")
        output = "nms" if has_nms and metadata.get("end2end") != "True" else "end-to-end"
    elif rows == class_count + 5:
        output = "anchors"
    else:
        raise ValueError("an unknown layout")
    graph = {
        "output": output,
        "shape": fixed,
        "batch": batch or 1,
        "half_input": blank.dtype == np.float16,
        "max_detections": None if output == "anchors" else rows,
    }
    return YoloGraph.model_validate(graph), (height, width)


def _freed(path: Path, graph: YoloGraph, shape: tuple[int, int]) -> YoloGraph:
    """Rewrites the file to take any shape, unless its layout is unknown or then fails to run."""
    model = onnx.load_model(path)
    pixel_type = np.float16 if graph.half_input else np.float32
    blank = np.zeros((1, 3, shape[0], shape[1] + 32), pixel_type)
    try:
        free_shape(model, round(_MAX_GROWTH * max(shape)) + 32)
        freed = model.SerializeToString()
        _open(freed).run(None, {model.graph.input[0].name: blank})
    except (UnknownLayoutError, *UNREADABLE):
        return graph
    path.write_bytes(freed)
    return graph.model_copy(update={"shape": None, "batch": 1})


def _tile_sides(graph: YoloGraph, side: int, stride: int) -> tuple[int, ...]:
    if graph.shape:
        return (side,)
    # A graph that takes its best anchors fails on a tile with too few, one to each 8×8 pixels.
    needed = (graph.max_detections or 0) * (5 if graph.output == "nms" else 1)
    others = [s for s in ROOMY_TILE_SIDES if s <= _MAX_GROWTH * side and (s // 8) ** 2 >= needed]
    return tuple(sorted({side, *(s for s in others if s % stride == 0)}))
