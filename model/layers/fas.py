"""Frequency adaptive selection (AD³I-Net, eq. 9–13)."""

import torch
from torch import Tensor, nn

from skewbox.model.layers.precision import at_least_float32
from skewbox.model.ops.fft_filter import FftFilter

GATE_REDUCTION = 4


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
