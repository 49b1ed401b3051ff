"""``irfft2(response · gate · rfft2(x))``, by FFT and by matrix products."""

import math

import torch
from torch import Tensor, nn


class FftFilter(nn.Module):
    """Filters `x` (B, C, H, W) by `response` (C, 2, H, W // 2 + 1) and `gate` (B, C, 1, 1)."""

    def forward(self, x: Tensor, response: Tensor, gate: Tensor) -> Tensor:
        spectrum = torch.fft.rfft2(x) * torch.complex(response[:, 0], response[:, 1])
        return torch.fft.irfft2(spectrum, s=x.shape[2:]) * gate


class MatrixFftFilter(nn.Module):
    """The same filter in stock operators: ONNX's own DFT is slow or absent in most runtimes."""

    def forward(self, x: Tensor, response: Tensor, gate: Tensor) -> Tensor:
        height, width = x.shape[2:]
        row_cos, row_sin = _basis(height, height, x)
        column_cos, column_sin = _basis(width, width // 2 + 1, x)

        real, imaginary = x @ column_cos, x @ -column_sin
        real, imaginary = _multiply(row_cos, -row_sin, real, imaginary)
        real, imaginary = (
            real * response[:, 0] - imaginary * response[:, 1],
            real * response[:, 1] + imaginary * response[:, 0],
        )
        real, imaginary = _multiply(row_cos, row_sin, real, imaginary)

        # Every column but zero and Nyquist also stands for its conjugate in the other half.
        bins = torch.arange(width // 2 + 1, device=x.device)
        weight = (2 - ((bins == 0) | (2 * bins == width)).to(x.dtype)) / height / width
        return (real @ (column_cos * weight).T - imaginary @ (column_sin * weight).T) * gate


def _basis(length: int, bins: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """Cosine and sine of 2π·position·bin/length, each (length, bins)."""
    positions = torch.arange(length, device=like.device)[:, None]
    products = positions * torch.arange(bins, device=like.device)
    # Whole turns are removed in integers, where it costs no precision.
    angles = (products - products // length * length).to(like.dtype) * (2 * math.pi) / length
    return angles.cos(), angles.sin()


def _multiply(cos: Tensor, sin: Tensor, real: Tensor, imaginary: Tensor) -> tuple[Tensor, Tensor]:
    return cos @ real - sin @ imaginary, cos @ imaginary + sin @ real
