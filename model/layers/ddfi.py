"""Dual-domain feature interaction (AD³I-Net, eq. 14–21)."""

import math

import torch
from torch import Tensor, nn

from skewbox.model.layers.precision import at_least_float32

CHANNEL_KERNEL = 5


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
        """Eq. 17 across channels, by the mean over positions so that tile size does not matter."""
        # Sharing the scale between both factors keeps them, and their sum, within float16.
        scale = at_least_float32(query.new_ones(())) * self.logit_scale / query.shape[1]
        root = scale.sqrt().to(query.dtype)
        logits = (query * root).transpose(1, 2) @ (key * root)
        return value @ logits.softmax(dim=2).transpose(1, 2)
