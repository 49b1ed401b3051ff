"""The second stage: class logits and a refinement for every RoI."""

import torch
from torch import Tensor, nn

from skewbox.model.config import BACKBONE_STRIDES, DetectorConfig
from skewbox.model.ops.roi_align import RoiGrid, RotatedRoiAlign


class BoxHead(nn.Module):
    def __init__(self, *, config: DetectorConfig, class_count: int) -> None:
        super().__init__()
        grid = RoiGrid(
            finest_stride=BACKBONE_STRIDES[0],
            levels=len(BACKBONE_STRIDES),
            size=config.roi_size,
            samples=config.roi_samples,
            finest_size=config.roi_finest_size,
            pixel_shift=config.roi_pixel_shift,
        )
        self.pool = RotatedRoiAlign(grid)
        self.growth, self.padding = config.roi_growth, config.roi_padding
        width = config.head_width
        # Pooled features are flattened as row, column, channel.
        self.first = nn.Linear(grid.size**2 * (config.roi_channels or config.channels), width)
        self.geometry = nn.Linear(6, width, bias=False) if config.head_sees_geometry else None
        self.second = nn.Linear(width, width)
        self.classify = nn.Linear(width, class_count + 1)
        self.refine = nn.Linear(width, 5)
        for layer, deviation in ((self.classify, 0.01), (self.refine, 0.001)):
            nn.init.normal_(layer.weight, std=deviation)
            nn.init.zeros_(layer.bias)

    def forward(self, table: Tensor, rois: Tensor, tile_shape: Tensor) -> tuple[Tensor, Tensor]:
        """Logits (B, R, classes + 1), background last, and deltas (B, R, 5) for each RoI."""
        return self.predict(self.pooled(table, rois, tile_shape), rois)

    def pooled(self, table: Tensor, rois: Tensor, tile_shape: Tensor) -> Tensor:
        sides = rois[..., 2:4] * self.growth + self.padding
        windows = torch.cat([rois[..., :2], sides, rois[..., 4:]], dim=-1)
        return self.pool(table, windows, tile_shape).flatten(2)

    def predict(self, pooled: Tensor, rois: Tensor) -> tuple[Tensor, Tensor]:
        x = self.first(pooled)
        if self.geometry is not None:
            x = x + self.geometry(_describe(rois).to(x.dtype))
        x = self.second(x.relu()).relu()
        return self.classify(x).float(), self.refine(x).float()


def _describe(rois: Tensor) -> Tensor:
    """What pooling discards: size, which tells a car from a lorry, and heading."""
    angles = torch.cat([rois[..., 4:], 2 * rois[..., 4:]], dim=-1)
    return torch.cat([(rois[..., 2:4].clamp(min=1) / 24).log(), angles.cos(), angles.sin()], dim=-1)
