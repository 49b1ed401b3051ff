"""The path that a GPU takes, run on the CPU."""

import numpy as np
import onnx
import pytest
import torch
from torch.overrides import TorchFunctionMode

from harness.geometry import random_boxes
from skewbox.export.onnx.export import export_onnx
from skewbox.export.runtimes.onnx import OnnxCpuRuntime
from skewbox.export.runtimes.pytorch import TorchRuntime
from skewbox.export.validation import compare, generated_tiles
from skewbox.model.config import Selection
from skewbox.model.errors import BackendError, DeviceLostError
from skewbox.model.modeling.detector import Trunk
from skewbox.model.modeling.rpn import rank_proposals
from skewbox.model.onnx_runtime import onnxruntime
from skewbox.model.store.card import BUNDLED_MODEL, graph_files
from skewbox.model.store.weights import load_detector
from skewbox.model.structures.detections import select_detections, select_proposals
from skewbox.service.inference.batcher import Batcher

pytestmark = pytest.mark.slow

TILES = generated_tiles(5, 128, 192)


def with_small_tiles(runtime):
    runtime.card = runtime.card.model_copy(update={"tile_sides": (128, 192)})
    runtime.batch_size = 2
    return runtime


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_each_precision_passes_the_comparison(model, precision):
    runtime = with_small_tiles(TorchRuntime(model, precision))
    assert len(runtime.detect(TILES)[0].detections) > 5
    assert compare(runtime, OnnxCpuRuntime(model)).fault(precision) is None
    trunk = runtime.run_trunk(TILES)
    assert trunk.pyramid.dtype == (np.float16 if precision == "fp16" else np.float32)
    assert trunk.proposals.dtype == np.float32


@pytest.mark.parametrize(
    ("stage", "harm", "named"),
    [
        ("trunk", lambda pyramid, *rest: (pyramid.roll(1, 1), *rest), "pyramid"),
        ("trunk", lambda pyramid, boxes, scores: (pyramid, boxes, scores * 0.9), "proposals"),
        ("trunk", lambda pyramid, boxes, scores: (pyramid, boxes + 3, scores), "proposals"),
        ("head", lambda boxes, scores: (boxes * 1.01, scores), "head"),
        ("head", lambda boxes, scores: (boxes + torch.tensor([0, 0, 0, 0, 0.3]), scores), "head"),
        ("head", lambda boxes, scores: (boxes, scores * torch.nan), "head"),
        ("infer", lambda boxes, *rest: (boxes.flip(0), *rest), "batched"),
    ],
)
def test_a_faulty_stage_fails_the_comparison(stage, harm, named):
    runtime = with_small_tiles(TorchRuntime(BUNDLED_MODEL))
    sound = getattr(runtime, stage)
    setattr(runtime, stage, lambda *inputs: harm(*sound(*inputs)))
    assert named in compare(runtime, OnnxCpuRuntime(BUNDLED_MODEL)).fault("fp16")


def test_folding_changes_nothing_and_leaves_no_norm(model):
    runtime = TorchRuntime(model)
    assert not any(isinstance(module, torch.nn.BatchNorm2d) for module in runtime._trunk.modules())
    with torch.no_grad():
        pyramid, _, scores = Trunk(load_detector(model))(torch.from_numpy(TILES))
    np.testing.assert_allclose(runtime.run_trunk(TILES).pyramid, pyramid, atol=1e-3)
    np.testing.assert_allclose(runtime.run_trunk(TILES).scores, scores, atol=1e-4)


def test_half_precision_graphs_run_and_keep_geometry_in_float32(tmp_path):
    export_onnx(load_detector(BUNDLED_MODEL), tmp_path, "fp16")
    trunk, head = (
        onnxruntime.InferenceSession(tmp_path / name, providers=["CPUExecutionProvider"])
        for name in graph_files("fp16")
    )
    for name in graph_files("fp16"):
        onnx.checker.check_model(tmp_path / name, full_check=True)
    reference = OnnxCpuRuntime(BUNDLED_MODEL)
    pyramid, expected = (
        trunk.run(["pyramid"], {"tiles": TILES[:1]})[0],
        reference.run_trunk(TILES[:1]).pyramid,
    )
    assert pyramid.dtype == np.float16
    assert np.abs(pyramid - expected).mean() < 0.01

    # The area of each of these coincident boxes overflows float16.
    rois, shape = np.float32([[(90, 60, 300, 300, 0.3)] * 2]), np.array([128, 192])
    boxes, scores = head.run(None, {"pyramid": pyramid, "rois": rois, "tile_shape": shape})
    assert boxes.dtype == scores.dtype == np.float32
    np.testing.assert_allclose(
        boxes, reference.run_head(expected, rois, shape)[0], rtol=0.01, atol=0.5
    )
    assert len(select_detections(boxes[0], np.ones((2, 1)), np.ones(2), Selection())) == 1


@pytest.mark.parametrize("rotated", [False, True])
def test_masked_selection_matches_the_hosts(rotated):
    selection = Selection(
        min_proposal_score=0.2,
        min_proposal_side=4,
        proposal_max_iou=0.4,
        rotated_proposal_nms=rotated,
    )
    boxes = random_boxes(0, 1200).astype(np.float32).reshape(2, 3, 200, 5)
    scores = np.random.default_rng(0).random((2, 3, 200), np.float32)
    rois, ranked = rank_proposals(torch.from_numpy(boxes), torch.from_numpy(scores), selection)
    for tile in range(2):
        expected, _ = select_proposals(boxes[tile], scores[tile], selection)
        np.testing.assert_array_equal(rois[tile][ranked[tile] >= 0], expected)


def test_counts_are_clamped_to_the_level_and_to_tensorrts_limit(paper_model):
    assert Selection(proposals_per_level=5000).proposals_per_level == 3840
    scores = OnnxCpuRuntime(paper_model).run_trunk(generated_tiles(1, 512, 512)).scores[0]
    assert np.count_nonzero(scores, axis=1).tolist() == [2000, 2000, 2000, 768, 192]


class RefuseHostValues(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), keywords=None):
        assert function.__name__ not in ("tensor", "as_tensor", "new_tensor", "cpu", "numpy")
        return function(*arguments, **(keywords or {}))


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_batch_never_involves_the_host(model, precision):
    """Meta tensors have no values, so anything that a CUDA graph could not capture fails."""
    runtime = TorchRuntime(model, precision, "meta")
    tiles = torch.empty(4, 256, 384, 3, dtype=torch.uint8, device="meta")
    with RefuseHostValues():
        boxes, *_ = runtime.infer(tiles)
    assert boxes.shape == (4, runtime.card.network.selection.max_proposals, 5)


def short_of_memory(most_tiles):
    runtime = TorchRuntime(BUNDLED_MODEL)
    runtime.batch_size, infer = 16, runtime.infer

    def limited(tiles):
        if len(tiles) > most_tiles:
            raise torch.OutOfMemoryError
        return infer(tiles)

    runtime.infer = limited
    return runtime


def test_the_batch_shrinks_until_it_fits():
    runtime = short_of_memory(most_tiles=3)
    for result, expected in zip(
        runtime.detect(TILES), TorchRuntime(BUNDLED_MODEL).detect(TILES), strict=True
    ):
        np.testing.assert_allclose(result.detections.scores, expected.detections.scores, atol=1e-4)
    assert runtime.batch_size == 2
    with pytest.raises(BackendError, match="memory"):
        short_of_memory(most_tiles=0).detect(TILES)


def test_only_an_error_that_outlasts_its_call_is_fatal(monkeypatch):
    def fail(*arguments):
        raise RuntimeError("CUDA error: an illegal memory access was encountered\nmore")

    runtime, reported = TorchRuntime(BUNDLED_MODEL), []
    runtime.infer = fail
    with Batcher(runtime, reported.append) as batcher:
        assert type(batcher.submit(TILES[0]).exception()) is RuntimeError
        monkeypatch.setattr(torch.cpu, "synchronize", fail)
        error = batcher.submit(TILES[0]).exception()
    assert isinstance(error, DeviceLostError)
    assert reported == [error]
