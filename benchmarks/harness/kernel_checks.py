"""Comparisons of each Triton kernel with its CPU op, shared by the tests and the GPU benchmark.

Each takes a device: "cuda", or "cpu" under Triton's interpreter.
"""

import torch
from torch.testing import assert_close

from skewbox.model.ops import fft_filter, nms, roi_align
from skewbox.model.ops.roi_align import RoiGrid, RotatedRoiAlign

GRIDS = RoiGrid(4, 4, 7, 2, 8.0, 0.5), RoiGrid(4, 4, 7, 1, 6.0, 0.0)


def random_boxes(*shape, extent, sides):
    sizes = (sides[0] + torch.rand(*shape, 2) * (sides[1] - sides[0])).sort(descending=True).values
    return torch.cat(
        [torch.rand(*shape, 2) * extent, sizes, (torch.rand(*shape, 1) - 0.5) * 3.14], -1
    )


def roi_inputs(channels):
    """Two 64×96 tiles, with RoIs on every level and over the edges."""
    torch.manual_seed(0)
    rois = random_boxes(2, 4, extent=80, sides=(8, 10))
    rois[..., 2:4] *= torch.tensor([1, 2.2, 4.3, 9])[:, None]
    return torch.randn(2, 384 + 96 + 24 + 6, channels), rois, torch.tensor([64, 96])


def fft_inputs(height, width):
    torch.manual_seed(0)
    response = torch.fft.rfft2(torch.randn(3, height, width), norm="ortho")
    parts = torch.stack([response.real, response.imag], dim=1)
    return torch.randn(2, 3, height, width), parts, torch.rand(2, 3, 1, 1)


def roi_align_forward(device):
    for grid, channels, dtype in zip(GRIDS, (70, 32), (torch.float32, torch.float16), strict=True):
        table, rois, tile_shape = roi_inputs(channels)
        inputs = table.to(dtype), rois, tile_shape
        result = roi_align._pool_with_triton(*(t.to(device) for t in inputs), *grid.as_arguments())
        tolerance = 1e-4 if dtype == torch.float32 else 4e-3
        assert_close(result.cpu(), RotatedRoiAlign(grid)(*inputs), atol=tolerance, rtol=0)


def roi_align_backward(device):
    for grid in GRIDS:
        table, rois, tile_shape = roi_inputs(5)
        pooled = RotatedRoiAlign(grid)(table.requires_grad_(), rois, tile_shape)
        gradient, result = torch.randn_like(pooled), torch.zeros(table.shape, device=device)
        inputs = (t.to(device) for t in (rois, tile_shape, gradient))
        roi_align._scatter_with_triton(result, *inputs, *grid.as_arguments())
        assert_close(
            result.cpu(), torch.autograd.grad(pooled, table, gradient)[0], atol=1e-4, rtol=0
        )


def roi_align_stays_inside_its_table(device):
    table, rois, _ = roi_inputs(4)
    rois[0, 0], rois[0, 1], rois[0, 2, :2] = torch.nan, torch.inf, -1e30
    fenced = torch.full((4, *table.shape[1:]), 1e9, device=device)
    fenced[1:3] = 1
    for shape in ([6400, 9600], [-64, 96], [0, 0]):
        inputs = fenced[1:3], rois.to(device), torch.tensor(shape, device=device)
        assert roi_align._pool_with_triton(*inputs, *GRIDS[1].as_arguments()).abs().max() < 1.01


def fft_filter_forward(device):
    for shape in [(8, 8), (9, 15), (48, 50)]:
        x, response, gate = fft_inputs(*shape)
        inputs = x.contiguous(memory_format=torch.channels_last), response, gate
        result = fft_filter._filter_with_triton(*(t.to(device) for t in inputs))
        assert_close(result.cpu(), fft_filter.FftFilter()(*inputs), atol=1e-4, rtol=0)


def nms_of_random_boxes(device):
    torch.manual_seed(0)
    count = 3000 if device == "cuda" else 150
    boxes = random_boxes(3, count, extent=6 * count**0.5, sides=(10, 40))
    boxes[1, :, 4] = 0
    inputs = boxes, torch.randint(2, (3, count)), torch.tensor([count, count - 37, 0])
    expected = nms.rotated_nms_mask(*inputs, 0.3)
    assert 0.1 < expected[0].float().mean() < 0.9
    assert torch.equal(nms._with_triton(*(t.to(device) for t in inputs), 0.3).cpu(), expected)


def nms_of_a_chain_and_of_coincident_boxes(device):
    """Each box of a chain overlaps only the next, so every verdict hangs on all before it."""
    boxes = torch.tensor([0, 0, 300, 300, 0.3]).repeat(2, 70, 1)
    boxes[0, :, 0] = 150 * torch.arange(70)
    inputs = boxes, torch.zeros(2, 70, dtype=torch.long), torch.tensor([70, 70])
    chain, coincident = nms._with_triton(*(t.to(device) for t in inputs), 0.2).tolist()
    assert chain == [True, False] * 35
    assert coincident == [True] + [False] * 69


CHECKS = [
    roi_align_forward,
    roi_align_backward,
    roi_align_stays_inside_its_table,
    fft_filter_forward,
    nms_of_random_boxes,
    nms_of_a_chain_and_of_coincident_boxes,
]
