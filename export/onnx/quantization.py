"""Makes a model's int8 trunk from its float32 one, for ONNX Runtime on a CPU.

Convolutions and sums become integer ones, with static scales. Everything else stays float.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from skewbox.export.onnx import rebuild
from skewbox.export.onnx.integer_ops import (
    CONTRIB,
    PIXELS_A_GROUP,
    Kernel,
    QuantisedTensor,
    Writer,
    for_packed_pixels,
    measure,
)
from skewbox.model.config import InputScaling, Selection
from skewbox.model.files import replacing
from skewbox.model.store.card import INT8_TRUNK_FILE, graph_files, model_file, read_card, write_card
from skewbox.model.structures.boxes import Floats, Pixels

_OPERANDS = {"Conv": 1, "MaxPool": 1, "Resize": 1, "Add": 2}
# With fewer weights than this, a convolution does not repay turning its float input into bytes.
_MIN_WEIGHTS = 16_384
# A dense convolution pays for evened inputs with uneven weights. A depthwise one does not.
_EVENNESS_FOR_DENSE = 0.5
_MIN_DIVISOR = 0.03


class Rewriter:
    """Rewrites a float graph in integers.

    Every map is written as floats too. Drop those that nothing reads afterwards.
    """

    def __init__(self, model: onnx.ModelProto, scaling: InputScaling, tiles: Iterable[Pixels]):
        self._nodes, self._scaling, self._writer = list(model.graph.node), scaling, Writer()
        self._constants = {own.name: own for own in model.graph.initializer}
        self._readers: dict[str, list[onnx.NodeProto]] = defaultdict(list)
        for node in self._nodes:
            for name in node.input:
                self._readers[name].append(node)
        self._stem = next(node for node in self._nodes if node.op_type == "Conv")
        self._chosen, names = self._choose()
        self._makers = {
            self._chosen[node.output[0]]: node
            for node in self._nodes
            if node.output[0] in self._chosen
        }
        self._spreads = measure(model, names, tiles)
        self._bytes: dict[str, QuantisedTensor] = {}

    def rewrite(self) -> Writer:
        for node in self._nodes:
            if node.output[0] in self._chosen:
                self._write(node, self._chosen[node.output[0]])
            elif node.output[0] not in self._bytes:
                self._writer.nodes.append(node)
        return self._writer

    def _choose(self) -> tuple[dict[str, str], list[str]]:
        """Each integer node's output with its name after any ReLU, and all the maps in bytes."""
        chosen, maps = {}, [self._stem.input[0]]
        for node in self._nodes:
            if self._repays_bytes(node) and node.input[0] not in maps:
                maps.append(node.input[0])
            operands = _OPERANDS.get(node.op_type)
            if operands and all(name in maps for name in node.input[:operands]):
                readers = self._readers[node.output[0]]
                fused = [reader.op_type for reader in readers] in (["Relu"], ["Clip"])
                chosen[node.output[0]] = (readers[0] if fused else node).output[0]
                maps.append(chosen[node.output[0]])
        return chosen, maps

    def _repays_bytes(self, node: onnx.NodeProto) -> bool:
        if node.op_type != "Conv":
            return node.op_type == "Resize"
        return bool(np.prod(self._constants[node.input[1]].dims) >= _MIN_WEIGHTS)

    def _write(self, node: onnx.NodeProto, output: str) -> None:
        writer, target = self._writer, self._fitted(output)
        if node is self._stem:
            self._write_stem(self._kernel(node), target)
        elif node.op_type == "Conv":
            source, kernel = self._input(node.input[0]), self._kernel(node)
            writer.convolve(source, kernel, target)
            is_linear = output == node.output[0]
            if is_linear and kernel.weight.shape[2:] == kernel.strides == (1, 1):
                self._bytes[output] = target
                return writer.project(source, kernel, output)
        elif node.op_type == "Add":
            writer.add(self._bytes[node.input[0]], self._bytes[node.input[1]], target)
        elif node.op_type == "Resize":
            target = writer.double(self._input(node.input[0]), output)
        else:
            target = writer.pool(self._bytes[node.input[0]], output, _attributes(node))
        self._bytes[output] = target
        writer.dequantise(target, output)

    def _write_stem(self, stem: Kernel, target: QuantisedTensor) -> None:
        """Reads the tile's own bytes. Its padding is the grey that is nearest to the mean."""
        mean, deviation = np.array(self._scaling.mean), np.array(self._scaling.deviation)
        grey = round(mean.mean())
        shift = (stem.weight * stem.by_input((grey - mean) / deviation)).sum(axis=(1, 2, 3))
        level = self._spreads[self._stem.input[0]].mean + (mean - grey) / deviation
        pixels = QuantisedTensor(
            self._writer.reshape("tiles", [0, 0, -1, 3 * PIXELS_A_GROUP]),
            step=1.0,
            zero=grey,
            divisors=np.tile(1 / deviation, PIXELS_A_GROUP),
            mean=np.tile(level, PIXELS_A_GROUP),
        )
        pairs = replace(target, name=f"{target.name}.pairs", divisors=np.tile(target.divisors, 2))
        self._writer.convolve(
            pixels, for_packed_pixels(replace(stem, bias=stem.bias + shift)), pairs
        )
        self._writer.reshape(pairs.name, [0, 0, -1, len(stem.bias)], target.name)

    def _input(self, name: str) -> QuantisedTensor:
        if name not in self._bytes:
            self._bytes[name] = self._fitted(name)
            self._writer.quantise(name, self._bytes[name])
        return self._bytes[name]

    def _fitted(self, name: str) -> QuantisedTensor:
        return QuantisedTensor.fitted(name, self._spreads[name], self._divisors(name))

    def _divisors(self, name: str) -> Floats:
        """Maps that are added or copied share theirs, and only convolutions can absorb them."""
        family, touching = [name], []
        for member in family:
            for node in (self._makers.get(member), *self._readers[member]):
                touching.append(node)
                if node is not None and node.output[0] in self._chosen and node.op_type != "Conv":
                    joined = (*node.input[: _OPERANDS[node.op_type]], self._chosen[node.output[0]])
                    family += [other for other in joined if other not in family]
        reach = np.max([self._spreads[member].reach for member in family], axis=0)
        if any(node is None or node.output[0] not in self._chosen for node in touching):
            return np.ones(len(reach))
        dense = any(
            node.op_type == "Conv" and self._constants[node.input[1]].dims[1] > 1
            for member in family
            for node in self._readers[member]
        )
        share = np.maximum(reach / max(reach.max(), 1e-12), _MIN_DIVISOR)
        return share ** (_EVENNESS_FOR_DENSE if dense else 1.0)

    def _kernel(self, node: onnx.NodeProto) -> Kernel:
        weight, *bias = (
            onnx.numpy_helper.to_array(self._constants[name]).astype(np.float64)
            for name in node.input[1:]
        )
        given = _attributes(node)
        return Kernel(
            weight,
            bias[0] if bias else np.zeros(len(weight)),
            given["group"],
            tuple(given["strides"]),
            tuple(given["pads"]),
        )


def _attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {own.name: onnx.helper.get_attribute_value(own) for own in node.attribute}


def export_int8(folder: Path, tiles: Iterable[Pixels]) -> None:
    """Writes a model's int8 trunk.

    Its scales are fitted to `tiles`. It is served with the float32 head, and not yet scored.
    """
    card = read_card(folder)
    config = card.network
    model = onnx.load_model(model_file(folder, graph_files()[0]))
    writer = Rewriter(model, config.input_scaling, tiles).rewrite()
    _decode_only_what_scores(writer, config.selection)
    rebuild(model.graph, writer.nodes, writer.constants)
    for proposals in model.graph.output[1:]:
        proposals.type.tensor_type.shape.dim[2].dim_param = "count"
    model.opset_import.append(onnx.helper.make_opsetid(CONTRIB, 1))
    with replacing(folder / INT8_TRUNK_FILE) as path:
        path.write_bytes(model.SerializeToString())
    write_card(card.model_copy(update={"int8_accuracy": None, "int8_needs_vnni": False}), folder)


def _decode_only_what_scores(writer: Writer, selection: Selection) -> None:
    """Makes the count of proposals follow the scores.

    A GPU needs a fixed count of proposals, and a CPU is quicker without one. The last proposal
    still tells whether the cap cut any, since otherwise it does not score.
    """
    floor = max(min(selection.min_proposal_score, selection.crowded_score), 1e-30)
    rankings = [node for node in writer.nodes if node.op_type == "TopK"]
    logits, floor = [node.input[0] for node in rankings], math.log(floor / (1 - floor))
    count = writer.count_above(logits, floor, spare=2, most=selection.proposals_per_level)
    for node in rankings:
        node.input[1] = count
