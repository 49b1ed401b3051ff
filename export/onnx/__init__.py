"""ONNX graphs: their export, their quantisation, and the pruning that both need."""

import graphlib
from collections.abc import Sequence

import onnx


def rebuild(
    graph: onnx.GraphProto,
    nodes: Sequence[onnx.NodeProto],
    constants: Sequence[onnx.TensorProto] = (),
) -> None:
    """Gives `graph` those of `nodes` that its outputs need, in an order in which they can run."""
    makers = {name: index for index, node in enumerate(nodes) for name in node.output}
    needs: dict[int, list[int]] = {}
    waiting = [makers[output.name] for output in graph.output]
    for index in waiting:
        if index not in needs:
            needs[index] = [makers[name] for name in nodes[index].input if name in makers]
            waiting += needs[index]
    kept = [nodes[index] for index in graphlib.TopologicalSorter(needs).static_order()]
    read = {name for node in kept for name in node.input}
    inputs = [own for own in graph.input if own.name in read]
    constants = [own for own in (*graph.initializer, *constants) if own.name in read]
    graph.CopyFrom(onnx.helper.make_graph(kept, graph.name, inputs, graph.output, constants))
