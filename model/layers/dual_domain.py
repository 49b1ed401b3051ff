"""AD³I-Net's block, with the ablations of its Table 1."""

import torch
from torch import Tensor, nn

from skewbox.model.config import DualDomain
from skewbox.model.layers.ddfi import DomainInteraction
from skewbox.model.layers.fas import FrequencySelection
from skewbox.model.layers.sas import SpatialSelection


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
