import itertools
import math

import numpy as np
import pytest
import torch
import torchvision

from harness.geometry import random_boxes
from skewbox.model.config import DetectorConfig
from skewbox.model.ops.roi_align import GatherRotatedRoiAlign, RoiGrid, RotatedRoiAlign, pack_levels
from skewbox.model.ops.roi_align_numba import pool_rois

STRIDES, TILE = (4, 8, 16, 32), (96, 160)
GRIDS = [
    RoiGrid(finest_stride=4, levels=4, size=7, samples=2, finest_size=14, pixel_shift=0.5),
    RoiGrid(finest_stride=4, levels=4, size=3, samples=1, finest_size=10, pixel_shift=0.0),
]


def pyramid():
    torch.manual_seed(0)
    return [torch.randn(2, 3, TILE[0] // s, TILE[1] // s, dtype=torch.float64) for s in STRIDES]


def sample(level, x, y):
    height, width = level.shape[1:]
    if not (-1 <= x <= width and -1 <= y <= height):
        return np.zeros(len(level))
    down = np.maximum(1 - np.abs(np.arange(height) - np.clip(y, 0, height - 1)), 0)
    across = np.maximum(1 - np.abs(np.arange(width) - np.clip(x, 0, width - 1)), 0)
    return down @ level @ across


def pool_one(levels, roi, grid):
    cx, cy, w, h, angle = roi
    index = min(max(math.floor(math.log2(math.sqrt(w * h) / grid.finest_size + 1e-6)), 0), 3)
    points = grid.size * grid.samples
    values = np.empty((points, points, 3))
    for row, column in itertools.product(range(points), repeat=2):
        offset = complex(((column + 0.5) / points - 0.5) * w, ((row + 0.5) / points - 0.5) * h)
        at = (complex(cx, cy) + offset * np.exp(1j * angle)) / STRIDES[index]
        values[row, column] = sample(
            levels[index], at.real - grid.pixel_shift, at.imag - grid.pixel_shift
        )
    cells = values.reshape(grid.size, grid.samples, grid.size, grid.samples, 3).mean((1, 3))
    return index, cells.reshape(-1, 3)


@pytest.mark.parametrize("grid", GRIDS)
def test_the_serving_kernel_matches_sampling_point_by_point(grid):
    fields = {f"roi_{name}": getattr(grid, name) for name in grid._fields[2:]}
    config = DetectorConfig(**fields, roi_growth=1.25, roi_padding=3)
    levels, rois = pyramid(), random_boxes(0, 40, 170, (5, 9))
    rois[:, 2:4] *= np.geomspace(1, 16, 40)[:, None]
    pooled = pool_rois(pack_levels(levels)[0].float().numpy(), rois, np.array(TILE), config)
    windows = rois * [1, 1, 1.25, 1.25, 1] + [0, 0, 3, 3, 0]
    used, expected = zip(
        *(pool_one([level[0].numpy() for level in levels], own, grid) for own in windows),
        strict=True,
    )
    np.testing.assert_allclose(pooled, expected, atol=1e-4)
    assert set(used) == {0, 1, 2, 3}


@pytest.mark.parametrize("grid", GRIDS)
@pytest.mark.parametrize("form", [RotatedRoiAlign, GatherRotatedRoiAlign])
def test_matches_sampling_point_by_point(form, grid):
    levels = pyramid()
    rois = random_boxes(0, 24, 170, (8, 12)).reshape(2, 12, 5)
    rois[..., 2:4] *= np.geomspace(1, 16, 12)[:, None]
    pooled = form(grid)(pack_levels(levels), torch.from_numpy(rois), torch.tensor(TILE))
    used = set()
    for tile, number in itertools.product(range(2), range(12)):
        index, expected = pool_one(
            [level[tile].numpy() for level in levels], rois[tile, number], grid
        )
        np.testing.assert_allclose(pooled[tile, number], expected, atol=1e-9)
        used.add(index)
    assert used == {0, 1, 2, 3}


def test_upright_rois_and_their_gradients_match_torchvision():
    levels = [level.requires_grad_() for level in pyramid()]
    rois = torch.tensor([[50.0, 40, 24, 12, 0], [2, 90, 30, 10, 0]], dtype=torch.float64)[:, None]
    ours = RotatedRoiAlign(GRIDS[0])(pack_levels(levels), rois, torch.tensor(TILE))
    extents = torchvision.ops.box_convert(rois[..., :4], "cxcywh", "xyxy")
    theirs = torchvision.ops.roi_align(levels[0], list(extents), 7, 1 / 4, 2, aligned=True)
    torch.testing.assert_close(ours[:, 0], theirs.flatten(2).transpose(1, 2))
    gradients = (torch.autograd.grad(x.square().sum(), levels[0]) for x in (ours, theirs))
    torch.testing.assert_close(*gradients)
