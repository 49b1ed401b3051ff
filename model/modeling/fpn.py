"""The feature pyramid, and the maps that RoIs are pooled from."""

from collections.abc import Sequence
from itertools import zip_longest

import torch.nn.functional as F
from torch import Tensor, nn

from skewbox.model.config import BACKBONE_STRIDES, DetectorConfig
from skewbox.model.modeling.blocks.ad3i import DualDomainBlock
from skewbox.model.modeling.blocks.eupea import EuPea


def convolution(inputs: int, outputs: int, size: int, *, norm: bool, relu: bool) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, size, padding=size // 2, bias=not norm)
    nn.init.xavier_uniform_(conv.weight)
    if conv.bias is not None:
        nn.init.zeros_(conv.bias)
    layers = nn.Sequential(conv)
    if norm:
        layers.append(nn.BatchNorm2d(outputs))
    if relu:
        layers.append(nn.ReLU(inplace=True))
    return layers


def _add_coarser(fine: Tensor, coarse: Tensor) -> Tensor:
    return fine + F.interpolate(coarse, scale_factor=2.0, mode="nearest")


class _Residual(nn.Module):
    """Starts as the identity, so that it can be added to a trained network."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first = convolution(channels, channels, 3, norm=True, relu=True)
        self.second = convolution(channels, channels, 3, norm=True, relu=False)
        nn.init.zeros_(self.second[-1].get_parameter("weight"))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.second(self.first(x))


class FeaturePyramid(nn.Module):
    """Takes the backbone's four maps to one map for each of `config.strides`."""

    def __init__(self, *, config: DetectorConfig, backbone_channels: Sequence[int]) -> None:
        super().__init__()
        self.first = BACKBONE_STRIDES.index(config.strides[0])
        self.has_stride_64 = config.strides[-1] == 64
        width, norm = config.channels, config.normalised
        inputs = backbone_channels[self.first :]
        self.laterals = nn.ModuleList(
            convolution(n, width, 1, norm=norm, relu=False) for n in inputs
        )
        self.blocks = nn.ModuleList(_block(config, s) for s in BACKBONE_STRIDES[self.first :])
        self.residuals = nn.ModuleList(
            nn.Sequential(*(_Residual(width) for _ in range(count)))
            for count, _ in zip_longest(config.residual_blocks, inputs, fillvalue=0)
        )
        self.outputs = nn.ModuleList(
            convolution(width, width, 3, norm=norm, relu=norm) for _ in inputs
        )
        self.attention = nn.ModuleList(_attention(config, stride) for stride in config.strides)

    def forward(self, features: Sequence[Tensor]) -> list[Tensor]:
        parts = zip(self.laterals, self.blocks, features[self.first :], strict=True)
        sums = [block(lateral(x)) for lateral, block, x in parts]
        for i in reversed(range(len(sums))):
            merged = _add_coarser(sums[i], sums[i + 1]) if i + 1 < len(sums) else sums[i]
            sums[i] = self.residuals[i](merged)
        levels = [output(x) for output, x in zip(self.outputs, sums, strict=True)]
        if self.has_stride_64:
            levels.append(levels[-1][:, :, ::2, ::2])
        return [attend(x) for attend, x in zip(self.attention, levels, strict=True)]


def _block(config: DetectorConfig, stride: int) -> nn.Module:
    if config.dual_domain == "none" or stride not in config.dual_domain_strides:
        return nn.Identity()
    return DualDomainBlock(
        variant=config.dual_domain,
        channels=config.channels,
        filter_grid=config.filter_grid,
        training_area=(config.training_size // stride) ** 2,
    )


def _attention(config: DetectorConfig, stride: int) -> nn.Module:
    if config.eupea == "none" or stride not in config.eupea_strides:
        return nn.Identity()
    return EuPea(variant=config.eupea)


class PyramidRoiMaps(nn.Module):
    """The maps for RoIs, as the pyramid's own levels of strides 4 to 32."""

    def forward(self, finest_feature: Tensor, levels: Sequence[Tensor]) -> list[Tensor]:
        return list(levels[: len(BACKBONE_STRIDES)])


class NarrowRoiMaps(nn.Module):
    """The maps for RoIs, as narrow copies of a pyramid from stride 8, and a cheap stride-4 map."""

    def __init__(self, *, finest_channels: int, pyramid_channels: int, channels: int) -> None:
        super().__init__()
        self.detail = convolution(finest_channels, channels, 1, norm=True, relu=False)
        self.narrow = nn.ModuleList(
            convolution(pyramid_channels, channels, 1, norm=True, relu=False)
            for _ in BACKBONE_STRIDES[1:]
        )

    def forward(self, finest_feature: Tensor, levels: Sequence[Tensor]) -> list[Tensor]:
        maps = [narrow(x) for narrow, x in zip(self.narrow, levels, strict=False)]
        return [_add_coarser(self.detail(finest_feature), maps[0]), *maps]
