"""Writes a detector's two ONNX graphs, with any batch size and any tile shape.

`FftFilter` and `RotatedRoiAlign` are single nodes of the domain `skewbox`. Each has a model-local
function of stock operators, which a runtime expands unless it has a kernel of that name.
"""

import copy
import logging
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx
import onnx.compose
import torch
from torch import Tensor, nn
from torch.export import Dim

from skewbox.export.names import DOMAIN, HEAD_OUTPUTS, PLUGIN_VERSION, TRUNK_OUTPUTS
from skewbox.export.onnx import rebuild
from skewbox.model.config import Precision
from skewbox.model.files import replacing
from skewbox.model.modeling.detector import Head, OrientedRcnn, Trunk, for_inference
from skewbox.model.ops.fft_filter import FftFilter, MatrixFftFilter
from skewbox.model.ops.roi_align import GatherRotatedRoiAlign, RoiGrid
from skewbox.model.store.card import POOLED_HEAD_FILE, graph_files

OPSET = 18
_PLUGIN = {"plugin_version": PLUGIN_VERSION, "plugin_namespace": DOMAIN}

# A graph's inputs, each with an example and the names of its free axes.
Inputs = Mapping[str, tuple[Tensor, Mapping[int, str]]]


class _FftFilterNode(nn.Module):
    def forward(self, x: Tensor, response: Tensor, gate: Tensor) -> Tensor:
        return _node("FftFilter", [x, response, gate], {}, x.shape)


class _RoiAlignNode(nn.Module):
    def __init__(self, grid: RoiGrid) -> None:
        super().__init__()
        self.grid = grid

    def forward(self, table: Tensor, rois: Tensor, tile_shape: Tensor) -> Tensor:
        shape = self.grid.pooled_shape(table, rois)
        return _node("RotatedRoiAlign", [table, rois, tile_shape], self.grid._asdict(), shape)


def _node(
    name: str, inputs: list[Tensor], attributes: dict[str, Any], shape: Sequence[int]
) -> Tensor:
    return torch.onnx.ops.symbolic(
        f"{DOMAIN}::{name}",
        inputs,
        attributes | _PLUGIN,
        dtype=inputs[0].dtype,
        shape=shape,
        version=1,
    )


def export_onnx(detector: OrientedRcnn, folder: Path, precision: Precision = "fp32") -> None:
    """Writes a model's graphs.

    TensorRT is strongly typed, so the precision of each tensor is written into the graphs.
    """
    detector = for_inference(detector, precision)
    trunk, head = _trunk_graph(detector), _head_graph(detector)
    graphs = dict(zip(graph_files(precision), (trunk, head), strict=True))
    if precision == "fp32":
        graphs[POOLED_HEAD_FILE] = _without_pooling(head)
    for name, graph in graphs.items():
        with replacing(folder / name) as path:
            path.write_bytes(graph.SerializeToString())


def _trunk_graph(detector: OrientedRcnn) -> onnx.ModelProto:
    filters = [name for name, module in detector.named_modules() if isinstance(module, FftFilter)]
    for name in filters:
        detector.set_submodule(name, _FftFilterNode())
    tiles = torch.zeros(2, 256, 320, 3, dtype=torch.uint8)
    model = _trace(
        Trunk(detector),
        {"tiles": (tiles, {0: "batch", 1: "height", 2: "width"})},
        TRUNK_OUTPUTS,
    )
    if filters:
        inputs: Inputs = {
            "x": (torch.zeros(2, 3, 8, 10), {0: "batch", 1: "channels", 2: "rows", 3: "columns"}),
            "response": (torch.zeros(3, 2, 8, 6), {0: "channels", 2: "rows", 3: "bins"}),
            "gate": (torch.zeros(2, 3, 1, 1), {0: "batch", 1: "channels"}),
        }
        _define(model, "FftFilter", _trace(MatrixFftFilter(), inputs, ["filtered"]))
    return model


def _head_graph(detector: OrientedRcnn) -> onnx.ModelProto:
    grid, config = detector.box_head.pool.grid, detector.config
    detector.set_submodule("box_head.pool", _RoiAlignNode(grid))
    dtype = detector.box_head.first.weight.dtype
    table = torch.zeros(2, 340, config.roi_channels or config.channels, dtype=dtype)
    inputs: Inputs = {
        "pyramid": (table, {0: "batch", 1: "positions"}),
        "rois": (torch.ones(2, 3, 5), {0: "batch", 1: "rois"}),
        "tile_shape": (torch.tensor([64, 64]), {}),
    }
    model = _trace(Head(detector), inputs, HEAD_OUTPUTS)
    _define(model, "RotatedRoiAlign", _trace(GatherRotatedRoiAlign(grid), inputs, ["pooled"]))
    return model


def _without_pooling(head: onnx.ModelProto) -> onnx.ModelProto:
    """Takes `pooled` (B, R, cells, C) in place of the pyramid."""
    model = copy.deepcopy(head)
    graph, floats = model.graph, onnx.TensorProto.FLOAT
    pooling = next(node for node in graph.node if node.domain == DOMAIN)
    pooling.CopyFrom(onnx.helper.make_node("Identity", ["pooled"], pooling.output))
    graph.input.append(onnx.helper.make_tensor_value_info("pooled", floats, [None] * 4))
    rebuild(graph, graph.node)
    model.ClearField("functions")
    return model


def _trace(module: nn.Module, inputs: Inputs, outputs: Sequence[str]) -> onnx.ModelProto:
    def free(name: str) -> Any:
        return 32 * Dim(f"coarsest_{name}", min=2) if name in ("height", "width") else Dim.DYNAMIC

    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        program = torch.onnx.export(
            module.eval(),
            tuple(example for example, _ in inputs.values()),
            input_names=list(inputs),
            output_names=list(outputs),
            dynamic_shapes=[
                {i: free(name) for i, name in axes.items()} for _, axes in inputs.values()
            ],
            opset_version=OPSET,
            verbose=False,
        )
    assert program is not None
    model = program.model_proto
    _tidy(model, inputs)
    return model


def _tidy(model: onnx.ModelProto, inputs: Inputs) -> None:
    """Names the free axes, and drops the tracer's notes, which hold the exporter's file paths."""
    graph = model.graph
    parts: list[Any] = [model, graph, *graph.node, *graph.input, *graph.output, *graph.initializer]
    for part in parts:
        part.ClearField("metadata_props")
    # The tracer's symbolic shapes would hide the fixed ones that a runtime infers for a tile shape.
    graph.ClearField("value_info")
    for output in graph.output:
        for dimension in output.type.tensor_type.shape.dim:
            dimension.ClearField("dim_param")
    for value in graph.input:
        for axis, name in inputs[value.name][1].items():
            value.type.tensor_type.shape.dim[axis].dim_param = name


def _define(model: onnx.ModelProto, name: str, body: onnx.ModelProto) -> None:
    """Adds `body` to `model` as the function behind its `name` nodes."""
    graph = onnx.compose.add_prefix_graph(body.graph, f"{name}/")
    constants = [
        onnx.helper.make_node("Constant", [], [t.name], value=t) for t in graph.initializer
    ]
    caller = next(node for node in model.graph.node if node.op_type == name)
    function = onnx.helper.make_function(
        DOMAIN,
        name,
        [value.name for value in graph.input],
        [value.name for value in graph.output],
        [*constants, *graph.node],
        body.opset_import,
        attributes=[attribute.name for attribute in caller.attribute],
    )
    model.functions.append(function)
