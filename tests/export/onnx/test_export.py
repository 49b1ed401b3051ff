import shutil

import numpy as np
import onnx
import pytest

from harness.geometry import matched_share, random_boxes
from harness.painted import paint
from skewbox.export.runtimes.onnx import OnnxCpuRuntime
from skewbox.export.runtimes.pytorch import TorchRuntime
from skewbox.model.onnx_runtime import onnxruntime
from skewbox.model.store.card import BUNDLED_MODEL, POOLED_HEAD_FILE, graph_files

pytestmark = pytest.mark.slow

TRUNK_FILE, HEAD_FILE = graph_files()


def tiles_of(height, width):
    return np.stack([paint(width, height, random_boxes(i, 9, height), seed=i) for i in range(3)])


@pytest.mark.parametrize("shape", [(256, 256), (384, 640), (96, 160)])
def test_onnx_runtime_matches_torch(model, shape):
    ours, reference = OnnxCpuRuntime(model), TorchRuntime(model)
    tiles = tiles_of(*shape)
    trunk, expected = ours.run_trunk(tiles), reference.run_trunk(tiles)
    np.testing.assert_allclose(trunk.pyramid, expected.pyramid, atol=1e-3)
    np.testing.assert_allclose(trunk.scores, expected.scores, atol=1e-4)
    # Near ties may change places, so each proposal is looked for among all of the others.
    gaps = np.abs(expected.proposals[0, :, :50, None, :4] - trunk.proposals[0, :, None, :, :4]).max(
        axis=3
    )
    assert gaps.min(axis=2).max() < 0.05

    rois = random_boxes(0, 60, 300, (4, 500)).astype(np.float32).reshape(3, 20, 5)
    inputs = expected.pyramid, rois, np.array(shape)
    for result, wanted in zip(ours.run_head(*inputs), reference.run_head(*inputs), strict=True):
        np.testing.assert_allclose(result, wanted, rtol=1e-3, atol=2e-3)


def test_each_tile_of_a_batch_gets_the_result_it_would_alone(model):
    runtime, tiles = OnnxCpuRuntime(model), tiles_of(256, 256)
    for tile, result in zip(tiles, runtime.detect(tiles), strict=True):
        alone = runtime.detect(tile[None])[0].detections
        np.testing.assert_allclose(result.detections.scores, alone.scores, atol=1e-5)
        assert matched_share(alone.boxes[:50], result.detections.boxes, 0.999) == 1


@pytest.mark.parametrize(
    ("file", "name"), [(TRUNK_FILE, "FftFilter"), (HEAD_FILE, "RotatedRoiAlign")]
)
def test_our_nodes_carry_bodies_of_stock_operators(model, file, name):
    graph = onnx.load(model / file)
    onnx.checker.check_model(graph, full_check=True)
    assert {(n.domain, n.op_type) for n in graph.graph.node if n.domain} == {("skewbox", name)}
    (function,) = graph.functions
    assert (function.domain, function.name) == ("skewbox", name)
    assert not any(node.domain for node in function.node)
    used = {node.op_type for node in (*graph.graph.node, *function.node)}
    assert not used & {"DFT", "NonZero", "NonMaxSuppression", "Loop"}
    # The tracer leaves stack traces, with file paths, on each node.
    assert not any(node.metadata_props for node in (*graph.graph.node, *function.node))


def test_the_graphs_run_in_a_default_session_at_any_shape():
    trunk = onnxruntime.InferenceSession(
        BUNDLED_MODEL / TRUNK_FILE, providers=["CPUExecutionProvider"]
    )
    for shape in [(64, 96), (288, 160)]:
        tiles = tiles_of(*shape)
        expected = OnnxCpuRuntime(BUNDLED_MODEL).run_trunk(tiles).pyramid
        np.testing.assert_allclose(trunk.run(["pyramid"], {"tiles": tiles})[0], expected, atol=1e-3)


@pytest.mark.parametrize(
    ("change", "crowded"),
    [
        ({"max_proposals": 5, "crowded_score": 0.0}, True),
        ({"max_proposals": 5, "crowded_score": 1.0}, False),
    ],
)
def test_a_tile_is_flagged_when_a_cap_cuts_a_proposal_that_scores(paper_model, change, crowded):
    runtime = OnnxCpuRuntime(paper_model)
    config = runtime.card.network
    config = config.model_copy(update={"selection": config.selection.model_copy(update=change)})
    runtime.card = runtime.card.model_copy(update={"detector": config})
    assert runtime.detect(tiles_of(64, 64))[0].crowded == crowded


def test_the_whole_head_graph_agrees_with_pooling_in_numba(model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    (folder / POOLED_HEAD_FILE).unlink()
    quick, stock = OnnxCpuRuntime(model), OnnxCpuRuntime(folder)
    rois = random_boxes(0, 60, 300, (4, 500)).astype(np.float32).reshape(3, 20, 5)
    inputs = quick.run_trunk(tiles_of(256, 320)).pyramid, rois, np.array([256, 320])
    for result, wanted in zip(stock.run_head(*inputs), quick.run_head(*inputs), strict=True):
        np.testing.assert_allclose(result, wanted, rtol=1e-3, atol=2e-3)
