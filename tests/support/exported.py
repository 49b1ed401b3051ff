"""Checks a model folder's graphs against its weights."""

import numpy as np

from harness.geometry import random_boxes
from harness.painted import paint
from skewbox.export.runtimes.onnx import OnnxCpuRuntime
from skewbox.export.runtimes.pytorch import TorchRuntime


def assert_onnx_matches_torch(folder):
    ours, reference = OnnxCpuRuntime(folder), TorchRuntime(folder)
    tiles = paint(160, 96, random_boxes(0, 9, 96))[None]
    trunk, expected = ours.run_trunk(tiles), reference.run_trunk(tiles)
    np.testing.assert_allclose(trunk.pyramid, expected.pyramid, rtol=1e-3, atol=1e-3)
    np.testing.assert_allclose(trunk.scores, expected.scores, atol=1e-4)
    # Near ties may change places, so each proposal is looked for among all of the others.
    gaps = np.abs(expected.proposals[0, :, :10, None, :4] - trunk.proposals[0, :, None, :, :4])
    assert gaps.max(axis=3).min(axis=2).max() < 0.05
    inputs = expected.pyramid, expected.proposals[:, 0, :20], np.array([96, 160])
    for result, wanted in zip(ours.run_head(*inputs), reference.run_head(*inputs), strict=True):
        np.testing.assert_allclose(result, wanted, rtol=1e-3, atol=2e-3)
