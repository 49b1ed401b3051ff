"""Rotated RoIAlign over all pyramid levels at once, as a weighted gather from one table."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@dataclass(frozen=True, kw_only=True)
class RoiGrid:
    """Where an RoI is sampled: on which level, and at which points."""

    strides: tuple[int, ...]
    size: int
    samples: int
    finest_size: float
    pixel_shift: float


def pack_levels(levels: Sequence[Tensor]) -> Tensor:
    """Lays (B, C, H, W) maps end to end in one channels-last (B, positions, C) table."""
    return torch.cat([level.permute(0, 2, 3, 1).flatten(1, 2) for level in levels], dim=1)


def bilinear_taps(grid: RoiGrid, rois: Tensor, tile_shape: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Table rows and weights of the four neighbours of every sample, each (B, R, points).

    Points are ordered by cell row, cell column, then sample. Rows count from each tile's start.
    """
    strides = torch.tensor(grid.strides, device=rois.device)
    heights = (tile_shape[0] + strides - 1) // strides
    widths = (tile_shape[1] + strides - 1) // strides
    starts = (heights * widths).cumsum(0) - heights * widths

    cx, cy, w, h, angle = rois.split(1, dim=2)
    octaves = torch.log2((w * h).sqrt() / grid.finest_size + 1e-6)
    level = octaves.floor().clamp(0, len(grid.strides) - 1).long()
    stride, height, width = (values.to(rois.dtype)[level] for values in (strides, heights, widths))

    along, across = _unit_points(grid, rois)
    cos, sin = angle.cos() / stride, angle.sin() / stride
    x = (cx / stride - grid.pixel_shift) + along * (w * cos) - across * (h * sin)
    y = (cy / stride - grid.pixel_shift) + along * (w * sin) + across * (h * cos)
    columns, rows = _neighbours(x, width), _neighbours(y, height)
    return [
        ((row * width + column).long() + starts[level], row_weight * column_weight)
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


class RotatedRoiAlign(nn.Module):
    """Pools `rois` (B, R, 5) from `table` (B, positions, C) into (B, R, cells, C).

    `tile_shape` holds the height and width of the tiles that the table came from.
    """

    def __init__(self, grid: RoiGrid) -> None:
        super().__init__()
        self.grid = grid

    def forward(self, table: Tensor, rois: Tensor, tile_shape: Tensor) -> Tensor:
        rows, weights = zip(*self._flat_taps(table, rois, tile_shape), strict=True)
        taps_per_cell = 4 * self.grid.samples**2
        pooled = F.embedding_bag(
            torch.stack(rows, dim=3).reshape(-1, taps_per_cell),
            table.flatten(0, 1).to(rois.dtype),
            per_sample_weights=torch.stack(weights, dim=3).reshape(-1, taps_per_cell),
            mode="sum",
        )
        shape = (*rois.shape[:2], self.grid.size**2, table.shape[2])
        return pooled.reshape(shape) / self.grid.samples**2

    def _flat_taps(
        self, table: Tensor, rois: Tensor, tile_shape: Tensor
    ) -> list[tuple[Tensor, Tensor]]:
        tile_starts = torch.arange(table.shape[0], device=table.device) * table.shape[1]
        taps = bilinear_taps(self.grid, rois, tile_shape)
        return [(rows + tile_starts[:, None, None], weights) for rows, weights in taps]


class GatherRotatedRoiAlign(RotatedRoiAlign):
    """The same pooling in stock operators: `embedding_bag` would export as a loop."""

    def forward(self, table: Tensor, rois: Tensor, tile_shape: Tensor) -> Tensor:
        features = table.flatten(0, 1)
        taps = self._flat_taps(table, rois, tile_shape)
        first, *others = (
            F.embedding(rows, features) * weights[..., None] for rows, weights in taps
        )
        samples = sum(others, first)
        if self.grid.samples == 1:
            return samples
        return samples.unflatten(2, (self.grid.size**2, self.grid.samples**2)).mean(3)
