"""Rotated RoIAlign over all pyramid levels at once, as a weighted gather from one table."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from skewbox.model.ops.roi_align_numba import RoiGrid


def pack_levels(levels: Sequence[Tensor]) -> Tensor:
    """Lays (B, C, H, W) maps end to end in one channels-last (B, positions, C) table."""
    return torch.cat([level.permute(0, 2, 3, 1).flatten(1, 2) for level in levels], dim=1)


def bilinear_taps(
    grid: RoiGrid, table: Tensor, rois: Tensor, tile_shape: Tensor
) -> list[tuple[Tensor, Tensor]]:
    """Rows of the flattened table, and weights, for each sample's four neighbours.

    Each is (B, R, points), with points ordered by cell row, cell column, then sample.
    """
    strides = torch.tensor(
        [grid.finest_stride << i for i in range(grid.levels)], device=rois.device
    )
    heights = (tile_shape[0] + strides - 1) // strides
    widths = (tile_shape[1] + strides - 1) // strides
    level_starts = (heights * widths).cumsum(0) - heights * widths
    tile_starts = torch.arange(table.shape[0], device=table.device) * table.shape[1]

    cx, cy, w, h, angle = rois.split(1, dim=2)
    octaves = torch.log2((w * h).sqrt() / grid.finest_size + 1e-6)
    level = octaves.floor().clamp(0, grid.levels - 1).long()
    stride, height, width = (values.to(rois.dtype)[level] for values in (strides, heights, widths))
    starts = level_starts[level] + tile_starts[:, None, None]

    along, across = _unit_points(grid, rois)
    cos, sin = angle.cos() / stride, angle.sin() / stride
    x = (cx / stride - grid.pixel_shift) + along * (w * cos) - across * (h * sin)
    y = (cy / stride - grid.pixel_shift) + along * (w * sin) + across * (h * cos)
    columns, rows = _neighbours(x, width), _neighbours(y, height)
    return [
        ((row * width + column).long() + starts, row_weight * column_weight)
        for row, row_weight in rows
        for column, column_weight in columns
    ]


def _unit_points(grid: RoiGrid, like: Tensor) -> tuple[Tensor, Tensor]:
    """Sample positions along and across a unit RoI centred on the origin."""
    cells, samples = range(grid.size), range(grid.samples)

    def position(cell: int, sample: int) -> float:
        return (cell + (sample + 0.5) / grid.samples) / grid.size - 0.5

    points = [
        (position(column, j), position(row, i))
        for row in cells
        for column in cells
        for i in samples
        for j in samples
    ]
    along, across = torch.tensor(points, dtype=like.dtype, device=like.device).unbind(1)
    return along, across


def _neighbours(position: Tensor, extent: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Samples more than a pixel outside the map weigh nothing; nearer ones clamp to its border."""
    inside = ((position >= -1) & (position <= extent)).to(position.dtype)
    clamped = torch.minimum(position.clamp(min=0), extent - 1)
    low = clamped.floor()
    fraction = (clamped - low) * inside
    return [(low, inside - fraction), (torch.minimum(low + 1, extent - 1), fraction)]


def _taps_by_cell(
    grid: RoiGrid, table: Tensor, rois: Tensor, tile_shape: Tensor
) -> tuple[Tensor, Tensor]:
    """Rows and weights, each (B · R · cells, taps)."""
    taps = zip(*bilinear_taps(grid, table, rois, tile_shape), strict=True)
    rows, weights = (torch.stack(parts, dim=3).reshape(-1, 4 * grid.samples**2) for parts in taps)
    return rows, weights / grid.samples**2


def _grid(counts: list[int], lengths: list[float]) -> RoiGrid:
    return RoiGrid._make([*counts, *lengths])


@torch.library.custom_op("skewbox::rotated_roi_align", mutates_args=(), device_types="cpu")
def _pool(
    table: Tensor, rois: Tensor, tile_shape: Tensor, counts: list[int], lengths: list[float]
) -> Tensor:
    grid = _grid(counts, lengths)
    rows, weights = _taps_by_cell(grid, table, rois, tile_shape)
    features = table.flatten(0, 1).to(rois.dtype)
    pooled = F.embedding_bag(rows, features, per_sample_weights=weights, mode="sum")
    return pooled.reshape(grid.pooled_shape(table, rois)).to(table.dtype)


@torch.library.custom_op(
    "skewbox::rotated_roi_align_backward", mutates_args=("table",), device_types="cpu"
)
def _scatter(
    table: Tensor,
    rois: Tensor,
    tile_shape: Tensor,
    pooled: Tensor,
    counts: list[int],
    lengths: list[float],
) -> None:
    """Adds the gradient `pooled` into the gradient `table`."""
    rows, weights = _taps_by_cell(_grid(counts, lengths), table, rois, tile_shape)
    cells, flat = pooled.flatten(0, 2).to(table.dtype), table.flatten(0, 1)
    for tap_rows, tap_weights in zip(rows.T.contiguous(), weights.T, strict=True):
        flat.index_add_(0, tap_rows, cells * tap_weights[:, None])


@_pool.register_kernel("cuda")
def _pool_with_triton(
    table: Tensor, rois: Tensor, tile_shape: Tensor, counts: list[int], lengths: list[float]
) -> Tensor:
    from skewbox.model.ops.triton_kernels import launch_roi_align

    pooled = _empty_pooled(table, rois, tile_shape, counts, lengths)
    launch_roi_align(
        table.contiguous(), rois.contiguous(), tile_shape, pooled, _grid(counts, lengths)
    )
    return pooled


@_scatter.register_kernel("cuda")
def _scatter_with_triton(
    table: Tensor,
    rois: Tensor,
    tile_shape: Tensor,
    pooled: Tensor,
    counts: list[int],
    lengths: list[float],
) -> None:
    from skewbox.model.ops.triton_kernels import launch_roi_align

    grid = _grid(counts, lengths)
    launch_roi_align(table, rois.contiguous(), tile_shape, pooled.contiguous(), grid, backward=True)


@_pool.register_fake
def _empty_pooled(
    table: Tensor, rois: Tensor, tile_shape: Tensor, counts: list[int], lengths: list[float]
) -> Tensor:
    return table.new_empty(_grid(counts, lengths).pooled_shape(table, rois))


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    table, rois, tile_shape, *ctx.grid = inputs
    ctx.table_shape = table.shape
    ctx.save_for_backward(rois, tile_shape)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    """Returns the table's gradient.

    RoIs get no gradient. The sums are made in their precision, which is never half.
    """
    rois, tile_shape = ctx.saved_tensors
    to_table = rois.new_zeros(ctx.table_shape)
    _scatter(to_table, rois, tile_shape, gradient, *ctx.grid)
    return to_table.to(gradient.dtype), None, None, None, None


_pool.register_autograd(_backward, setup_context=_remember)


class RotatedRoiAlign(nn.Module):
    """Pools `rois` (B, R, 5) from `table` (B, positions, C) into (B, R, cells, C).

    `tile_shape` holds the height and width of the tiles that the table came from.
    """

    def __init__(self, grid: RoiGrid) -> None:
        super().__init__()
        self.grid = grid

    def forward(self, table: Tensor, rois: Tensor, tile_shape: Tensor) -> Tensor:
        return _pool(table, rois, tile_shape, *self.grid.as_arguments())


class GatherRotatedRoiAlign(RotatedRoiAlign):
    """The same pooling in stock operators: `embedding_bag` would export as a loop."""

    def forward(self, table: Tensor, rois: Tensor, tile_shape: Tensor) -> Tensor:
        features = table.flatten(0, 1)
        first, *others = (
            F.embedding(rows, features).to(weights.dtype) * weights[..., None]
            for rows, weights in bilinear_taps(self.grid, table, rois, tile_shape)
        )
        samples = sum(others, first)
        if self.grid.samples > 1:
            samples = samples.unflatten(2, (self.grid.size**2, self.grid.samples**2)).mean(3)
        return samples.to(table.dtype)
