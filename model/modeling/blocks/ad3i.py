"""AD³I-Net's dual-domain block, with the ablations of its Table 1.

Its parts are spatial adaptive selection (SAS, eq. 1–8), frequency adaptive selection (FAS,
eq. 9–13) and dual-domain feature interaction (DDFI, eq. 14–21).
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from skewbox.model.config import DualDomain
from skewbox.model.modeling.blocks import at_least_float32
from skewbox.model.ops.fft_filter import FftFilter

WIDE_KERNELS = (5, 7, 9, 11)

GATE_REDUCTION = 4

CHANNEL_KERNEL = 5


def _depthwise(channels: int, size: int) -> nn.Conv2d:
    return nn.Conv2d(channels, channels, size, padding=size // 2, groups=channels)


class _WideKernels(nn.ModuleList):
    """SAS's wide kernels.

    Convolution is linear, so parallel kernels add up exactly to one of the largest size.
    """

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


def resample_filter(grid: Tensor, height: int, width: int) -> Tensor:
    """Interpolates a (C, 2, rows, columns) filter onto the half spectrum of a height × width map.

    The rows sample vertical frequency over one period, in FFT order. The columns sample horizontal
    frequency from zero to Nyquist. Axis 1 holds the real and the imaginary part.
    """
    rows, columns = grid.shape[2:]

    def steps(count: int) -> Tensor:
        return torch.arange(count, device=grid.device).to(grid.dtype)

    gap = (steps(height)[:, None] * rows / height - steps(rows)).abs()
    row_weights = (1 - torch.minimum(gap, rows - gap)).clamp(min=0)
    bins = steps(width // 2 + 1)
    column_weights = (1 - (bins * (2 * columns - 2) / width - steps(columns)[:, None]).abs()).clamp(
        min=0
    )
    spectrum = row_weights @ grid @ column_weights

    # The zero and Nyquist columns are their own mirror image, so they must be Hermitian.
    opposite = torch.cat([spectrum[:, :, :1], spectrum[:, :, 1:].flip(2)], dim=2)
    conjugate = torch.stack([opposite[:, 0], -opposite[:, 1]], dim=1)
    self_mirrored = (bins == 0) | (2 * bins == width)
    return torch.where(self_mirrored, (spectrum + conjugate) / 2, spectrum)


class FrequencySelection(nn.Module):
    """Filters each channel's spectrum by a learnt filter, scaled by a gate that reads the map."""

    def __init__(self, *, channels: int, grid: tuple[int, int]) -> None:
        super().__init__()
        identity = torch.stack([torch.ones(channels, *grid), torch.zeros(channels, *grid)], dim=1)
        self.filter = nn.Parameter(identity)
        self.squeeze = nn.Conv2d(channels, channels // GATE_REDUCTION, 1)
        self.expand = nn.Conv2d(channels // GATE_REDUCTION, channels, 1)
        self.apply_filter = FftFilter()

    def forward(self, x: Tensor) -> Tensor:
        precise = at_least_float32(x)
        means = precise.mean((2, 3), keepdim=True).to(x.dtype)
        gate = self.expand(self.squeeze(means)).sigmoid()  # eq. 9
        with torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False):
            response = resample_filter(self.filter, x.shape[2], x.shape[3])
            return self.apply_filter(precise, response, at_least_float32(gate)).to(x.dtype)


class _Domain(nn.Module):
    """One domain's projections. Maps are (B, positions, C), so 1×1 convolutions are linear."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(channels)
        self.qkv = nn.Linear(channels, 3 * channels)
        self.halve = nn.Linear(channels, channels // 2)

    def project(self, x: Tensor) -> tuple[Tensor, ...]:
        return self.qkv(self.norm(x.flatten(2).transpose(1, 2))).chunk(3, dim=2)  # eq. 14


class DomainInteraction(nn.Module):
    """Lets each domain's channels attend to the other's, then gates the joined channels."""

    def __init__(self, *, channels: int, training_area: int) -> None:
        super().__init__()
        self.spatial = _Domain(channels)
        self.frequency = _Domain(channels)
        self.channel_gate = nn.Conv1d(1, 1, CHANNEL_KERNEL, padding=CHANNEL_KERNEL // 2, bias=False)
        self.logit_scale = math.sqrt(training_area / channels)

    def forward(self, spatial: Tensor, frequency: Tensor) -> Tensor:
        spatial_query, spatial_key, spatial_value = self.spatial.project(spatial)
        frequency_query, frequency_key, frequency_value = self.frequency.project(frequency)
        first = self.spatial.halve(self._attend(frequency_query, spatial_key, spatial_value))
        second = self.frequency.halve(self._attend(spatial_query, frequency_key, frequency_value))
        joined = torch.cat([first, second], dim=2)  # eq. 20
        means = at_least_float32(joined).mean(1, keepdim=True).to(joined.dtype)
        pooled = means + joined.amax(1, keepdim=True)
        gated = joined * self.channel_gate(pooled).sigmoid()  # eq. 21
        return gated.transpose(1, 2).reshape(spatial.shape)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Attends across channels (eq.

        17), by a mean over positions, so tile size does not matter.
        """
        # Sharing the scale between both factors keeps them, and their sum, within float16.
        scale = at_least_float32(query.new_ones(())) * self.logit_scale / query.shape[1]
        root = scale.sqrt().to(query.dtype)
        logits = (query * root).transpose(1, 2) @ (key * root)
        return value @ logits.softmax(dim=2).transpose(1, 2)


class DualDomainBlock(nn.Module):
    """A residual whose branch starts at zero, so adding it leaves a trained model as it was."""

    def __init__(
        self,
        *,
        variant: DualDomain,
        channels: int,
        filter_grid: tuple[int, int],
        training_area: int,
    ) -> None:
        super().__init__()
        self.variant = variant
        if variant in ("sas", "full"):
            self.sas = SpatialSelection(channels=channels)
        if variant in ("fas", "full"):
            self.fas = FrequencySelection(channels=channels, grid=filter_grid)
        if variant == "full":
            self.ddfi = DomainInteraction(channels=channels, training_area=training_area)
        self.gain = nn.Parameter(torch.zeros(channels))

    def forward(self, x: Tensor) -> Tensor:
        if self.variant == "full":
            branch = self.ddfi(self.sas(x), self.fas(x))
        else:
            branch = self.sas(x) if self.variant == "sas" else self.fas(x)
        return x + self.gain.to(x.dtype)[:, None, None] * branch
