"""Spatial adaptive selection (AD³I-Net, eq. 1–8)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

WIDE_KERNELS = (5, 7, 9, 11)


def _depthwise(channels: int, size: int) -> nn.Conv2d:
    return nn.Conv2d(channels, channels, size, padding=size // 2, groups=channels)


class SpatialSelection(nn.Module):
    """Chooses, at each position, between a narrow and a wide receptive field."""

    def __init__(self, *, channels: int) -> None:
        super().__init__()
        self.narrow = _depthwise(channels, 3)
        self.wide = nn.ModuleList(_depthwise(channels, size) for size in WIDE_KERNELS)
        self.halve_narrow = nn.Conv2d(channels, channels // 2, 1)
        self.halve_wide = nn.Conv2d(channels, channels // 2, 1)
        self.select = nn.Conv2d(2, 2, 5, padding=2)

    def forward(self, x: Tensor) -> Tensor:
        narrow = self.narrow(x)  # eq. 1
        wide = self._sum_wide_kernels(narrow)  # eq. 2
        both = torch.cat([self.halve_narrow(narrow), self.halve_wide(wide)], dim=1)  # eq. 3
        pooled = torch.cat([both.mean(1, keepdim=True), both.amax(1, keepdim=True)], dim=1)
        masks = self.select(pooled).sigmoid()  # eq. 7
        return x * (masks[:, :1] * narrow + masks[:, 1:] * wide)  # eq. 8

    def _sum_wide_kernels(self, x: Tensor) -> Tensor:
        """Convolution is linear, so the four parallel kernels fold exactly into the largest."""
        largest = max(WIDE_KERNELS)
        kernels = [
            F.pad(conv.get_parameter("weight"), [(largest - size) // 2] * 4)
            for conv, size in zip(self.wide, WIDE_KERNELS, strict=True)
        ]
        biases: list[Tensor] = [conv.get_parameter("bias") for conv in self.wide]
        weight, bias = torch.stack(kernels).sum(0), torch.stack(biases).sum(0)
        return F.conv2d(x, weight, bias, padding=largest // 2, groups=x.shape[1])
