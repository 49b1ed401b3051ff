"""``irfft2(response · gate · rfft2(x))``, by FFT and by matrix products."""

import math
from typing import Any

import torch
from torch import Tensor, nn


@torch.library.custom_op("skewbox::fft_filter", mutates_args=(), device_types="cpu")
def _filter(x: Tensor, response: Tensor, gate: Tensor) -> Tensor:
    spectrum = torch.fft.rfft2(x) * torch.complex(response[:, 0], response[:, 1])
    return (torch.fft.irfft2(spectrum, s=x.shape[2:]) * gate).contiguous()


@_filter.register_kernel("cuda")
def _filter_with_triton(x: Tensor, response: Tensor, gate: Tensor) -> Tensor:
    from skewbox.model.ops.triton_kernels import launch_fft_filter

    filtered = _empty_filtered(x, response, gate)
    launch_fft_filter(x, response, gate, filtered)
    return filtered


@_filter.register_fake
def _empty_filtered(x: Tensor, response: Tensor, gate: Tensor) -> Tensor:
    return x.new_empty(x.shape)


def _remember(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    x, response, gate = ctx.saved_tensors
    conjugate = torch.stack([response[:, 0], -response[:, 1]], dim=1)
    product = torch.fft.rfft2(x).conj() * torch.fft.rfft2(gradient) * _column_weights(x)
    parts = torch.stack([product.real, product.imag], dim=2)
    to_gate = (parts * response).sum((2, 3, 4)).view_as(gate)
    return _filter(gradient, conjugate, gate), (parts * gate[:, :, None]).sum(0), to_gate


_filter.register_autograd(_backward, setup_context=_remember)


class FftFilter(nn.Module):
    """Filters `x` (B, C, H, W) by `response` (C, 2, H, W // 2 + 1) and `gate` (B, C, 1, 1)."""

    def forward(self, x: Tensor, response: Tensor, gate: Tensor) -> Tensor:
        return _filter(x, response, gate)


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
        weight = _column_weights(x)
        return (real @ (column_cos * weight).T - imaginary @ (column_sin * weight).T) * gate


def _column_weights(x: Tensor) -> Tensor:
    """The inverse's scale. Each column but zero and Nyquist also stands for its conjugate."""
    height, width = x.shape[2:]
    bins = torch.arange(width // 2 + 1, device=x.device)
    return (2 - ((bins == 0) | (2 * bins == width)).to(x.dtype)) / height / width


def _basis(length: int, bins: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the cosine and sine of 2π·position·bin/length, each (length, bins)."""
    positions = torch.arange(length, device=like.device)[:, None]
    products = positions * torch.arange(bins, device=like.device)
    # Whole turns are removed in integers, where it costs no precision.
    angles = (products - products // length * length).to(like.dtype) * (2 * math.pi) / length
    return angles.cos(), angles.sin()


def _multiply(cos: Tensor, sin: Tensor, real: Tensor, imaginary: Tensor) -> tuple[Tensor, Tensor]:
    return cos @ real - sin @ imaginary, cos @ imaginary + sin @ real
