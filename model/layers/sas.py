"""Spatial adaptive selection (AD³I-Net, eq. 1–8)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

WIDE_KERNELS = (5, 7, 9, 11)


def _depthwise(channels: int, size: int) -> nn.Conv2d:
    return nn.Conv2d(channels, channels, size, padding=size // 2, groups=channels)


class _WideKernels(nn.ModuleList):
    """Convolution is linear, so parallel kernels add up exactly to one of the largest size."""

    def summed(self) -> tuple[Tensor, Tensor]:
        kernels = [
            F.pad(conv.get_parameter("weight"), [(max(WIDE_KERNELS) - size) // 2] * 4)
            for conv, size in zip(self, WIDE_KERNELS, strict=True)
        ]
        biases: list[Tensor] = [conv.get_parameter("bias") for conv in self]
        return torch.stack(kernels).sum(0), torch.stack(biases).sum(0)

    def forward(self, x: Tensor) -> Tensor:
        return F.conv2d(x, *self.summed(), padding=max(WIDE_KERNELS) // 2, groups=x.shape[1])


class SpatialSelection(nn.Module):
    """Chooses, at each position, between a narrow and a wide receptive field."""

    def __init__(self, *, channels: int) -> None:
        super().__init__()
        self.narrow = _depthwise(channels, 3)
        self.wide: nn.Module = _WideKernels(_depthwise(channels, size) for size in WIDE_KERNELS)
        self.halve_narrow = nn.Conv2d(channels, channels // 2, 1)
        self.halve_wide = nn.Conv2d(channels, channels // 2, 1)
        self.select = nn.Conv2d(2, 2, 5, padding=2)

    def forward(self, x: Tensor) -> Tensor:
        narrow = self.narrow(x)  # eq. 1
        wide = self.wide(narrow)  # eq. 2
        both = torch.cat([self.halve_narrow(narrow), self.halve_wide(wide)], dim=1)  # eq. 3
        pooled = torch.cat([both.mean(1, keepdim=True), both.amax(1, keepdim=True)], dim=1)
        masks = self.select(pooled).sigmoid()  # eq. 7
        return x * (masks[:, :1] * narrow + masks[:, 1:] * wide)  # eq. 8

    def fold(self) -> None:
        """Stores the wide kernels as their sum, for inference."""
        assert isinstance(self.wide, _WideKernels)
        folded = _depthwise(self.narrow.in_channels, max(WIDE_KERNELS))
        folded.weight, folded.bias = (
            nn.Parameter(t, requires_grad=False) for t in self.wide.summed()
        )
        self.wide = folded
