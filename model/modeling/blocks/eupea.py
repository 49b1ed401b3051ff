"""Euclidean–Pearson attention (EuPea, eq. 2 and 5–9). It has no parameters."""

from torch import Tensor, nn

from skewbox.model.config import EuPeaVariant
from skewbox.model.modeling.blocks import at_least_float32

# Keeps a constant map's values and gradients finite.
_EPSILON = 1e-12


def eupea(x: Tensor, variant: EuPeaVariant = "full") -> Tensor:
    """Weights each value of (B, C, H, W) by how far it stands out within its image and channel."""
    precise = at_least_float32(x)
    centred = precise - precise.mean((2, 3), keepdim=True)
    # Rescaling cancels the variance and both constants of eq. 5, which leaves this.
    squared = centred * centred
    if variant == "correlation":
        information = _rescale(squared)
    elif variant == "absolute":
        information = _rescale(centred.abs()) + _rescale(squared)
    else:
        information = _rescale((squared.sum(2, keepdim=True) + _EPSILON).sqrt())  # eq. 2
        if variant == "full":
            information = information + _rescale(squared)  # eq. 8
    return information.sigmoid().to(x.dtype) * x  # eq. 9


def _rescale(x: Tensor) -> Tensor:
    low, high = x.amin((2, 3), keepdim=True), x.amax((2, 3), keepdim=True)
    return (x - low) / (high - low).clamp(min=_EPSILON**0.5)  # eq. 6–7


class EuPea(nn.Module):
    def __init__(self, *, variant: EuPeaVariant) -> None:
        super().__init__()
        self.variant = variant

    def forward(self, x: Tensor) -> Tensor:
        return eupea(x, self.variant)
