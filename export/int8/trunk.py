"""Makes a model folder's int8 trunk from its float32 one."""

import math
from collections.abc import Iterable
from pathlib import Path

import onnx

from skewbox.export.graphs import rebuild
from skewbox.export.int8.rewriting import Rewriter
from skewbox.export.int8.writer import CONTRIB, Writer
from skewbox.model.boxes import Pixels
from skewbox.model.card import INT8_TRUNK_FILE, graph_files, model_file, read_card, write_card
from skewbox.model.config import Selection
from skewbox.model.files import replacing


def export_int8(folder: Path, tiles: Iterable[Pixels]) -> None:
    """Its scales are fitted to `tiles`. It is served with the float32 head, and not yet scored."""
    card = read_card(folder)
    config = card.detector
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
    """A GPU needs a fixed count of proposals, and a CPU is quicker without one.

    The last proposal still tells whether the cap cut any, since otherwise it does not score.
    """
    floor = max(min(selection.min_proposal_score, selection.crowded_score), 1e-30)
    rankings = [node for node in writer.nodes if node.op_type == "TopK"]
    logits, floor = [node.input[0] for node in rankings], math.log(floor / (1 - floor))
    count = writer.count_above(logits, floor, spare=2, most=selection.proposals_per_level)
    for node in rankings:
        node.input[1] = count
