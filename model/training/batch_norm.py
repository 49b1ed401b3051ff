"""Batch norm and ReLU6 as one operator, for training in bfloat16 on a CPU.

PyTorch's own take a quarter of a step, in passes over memory that can be shared.
"""

import math
from typing import Any

import numpy as np
import torch
from numba import njit
from numpy.typing import NDArray
from torch import Tensor, nn

from skewbox.model.boxes import Floats

# The bits of bfloat16 values, which are the upper half of a float32's.
Bits = NDArray[np.uint16]
# Rows of channels are laid end to end up to this length, since short loops do not vectorise.
_ROW = 512


def fuse_batch_norms(model: nn.Module) -> None:
    """Swaps each batch norm, and the ReLU6 after it. The weights keep their names."""
    for parent in list(model.modules()):
        children = list(parent.named_children())
        for place, (_, norm) in enumerate(children):
            if not isinstance(norm, nn.BatchNorm2d):
                continue
            # timm's norms carry their activation.
            activation = getattr(norm, "act", nn.Identity())
            if isinstance(parent, nn.Sequential) and place + 1 < len(children):
                name, following = children[place + 1]
                if type(norm) is nn.BatchNorm2d and type(following) is nn.ReLU6:
                    activation = following
                    setattr(parent, name, nn.Identity())
            if isinstance(activation, nn.ReLU6 | nn.Identity):
                norm.__class__, norm.act = _FusedNorm, activation


class _FusedNorm(nn.BatchNorm2d):
    act: nn.Module

    def forward(self, x: Tensor) -> Tensor:
        if x.dtype != torch.bfloat16:
            return self.act(super().forward(x))
        bounds = (0.0, 6.0) if isinstance(self.act, nn.ReLU6) else (-math.inf, math.inf)
        x = x.contiguous(memory_format=torch.channels_last)
        mean, variance = self._statistics(x)
        return _Normalise.apply(
            x, self.weight, self.bias, mean, (variance + self.eps).rsqrt(), bounds, self.training
        )

    @torch.no_grad()
    def _statistics(self, x: Tensor) -> tuple[Tensor, Tensor]:
        assert self.running_mean is not None and self.running_var is not None
        if not self.training:
            return self.running_mean, self.running_var
        count = x.numel() // x.shape[1]
        sums, squares = _by_channel(_moments(_rows(x)), x) / count
        mean, variance = sums.float(), (squares - sums * sums).clamp(min=0).float()
        self.running_mean.lerp_(mean, self.momentum or 0)
        self.running_var.lerp_(variance * (count / max(count - 1, 1)), self.momentum or 0)
        return mean, variance


class _Normalise(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        mean: Tensor,
        inverse: Tensor,
        bounds: tuple[float, float],
        of_batch: bool,
    ) -> Tensor:
        gain = weight * inverse
        affine, y = _along_rows(x, gain, bias - mean * gain), torch.empty_like(x)
        ctx.save_for_backward(x, mean, inverse, gain)
        ctx.affine, ctx.bounds, ctx.of_batch = affine, np.array(bounds, np.float32), of_batch
        _apply(_rows(x), affine, ctx.bounds, _rows(y))
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, mean, inverse, gain = ctx.saved_tensors
        gradient = gradient.contiguous(memory_format=torch.channels_last)
        inputs = _rows(x), _rows(gradient), ctx.affine, ctx.bounds
        sums, products = _by_channel(_gradient_sums(*inputs), x)
        to_bias, to_weight = sums.float(), ((products - mean * sums) * inverse).float()
        # A batch's own statistics depend on its values too.
        share = ctx.of_batch * x.shape[1] / x.numel()
        slope = -gain * inverse * to_weight * share
        offset, to_input = -gain * to_bias * share - slope * mean, torch.empty_like(x)
        _input_gradient(*inputs, _along_rows(x, slope, offset), _rows(to_input))
        return to_input, to_weight, to_bias, None, None, None, None


def _repeats(x: Tensor) -> int:
    """How many positions share a row."""
    return math.gcd(x.numel() // x.shape[1], 1 << (_ROW // x.shape[1]).bit_length())


def _rows(x: Tensor) -> Bits:
    values = x.detach().permute(0, 2, 3, 1).view(torch.uint16).numpy()
    return values.reshape(-1, _repeats(x) * x.shape[1])


def _along_rows(x: Tensor, *by_channel: Tensor) -> Floats:
    return np.tile(torch.stack(by_channel).numpy(), _repeats(x))


def _by_channel(sums: Floats, x: Tensor) -> Tensor:
    return torch.from_numpy(sums.reshape(len(sums), -1, x.shape[1]).sum(axis=1, dtype=np.float64))


@njit(inline="always")
def _widen(bits: Any) -> Any:
    return np.uint32(np.uint32(bits) << 16).view(np.float32)


@njit(inline="always")
def _narrow(value: Any) -> Any:
    return np.uint16(np.uint32(np.float32(value).view(np.uint32) + 0x8000) >> 16)


@njit(cache=True, nogil=True)
def _moments(x: Bits) -> Floats:
    sums, squares = np.zeros(x.shape[1], np.float32), np.zeros(x.shape[1], np.float32)
    for row in range(len(x)):
        for i in range(x.shape[1]):
            value = _widen(x[row, i])
            sums[i] += value
            squares[i] += value * value
    return np.stack((sums, squares))


@njit(cache=True, nogil=True)
def _apply(x: Bits, affine: Floats, bounds: Floats, y: Bits) -> None:
    gain, shift, low, high = affine[0], affine[1], bounds[0], bounds[1]
    for row in range(len(x)):
        for i in range(x.shape[1]):
            value = _widen(x[row, i]) * gain[i] + shift[i]
            # In this form a NaN passes through.
            value = low if value < low else value
            y[row, i] = _narrow(high if value > high else value)


@njit(cache=True, nogil=True)
def _gradient_sums(x: Bits, gradient: Bits, affine: Floats, bounds: Floats) -> Floats:
    gain, shift, low, high = affine[0], affine[1], bounds[0], bounds[1]
    sums, products = np.zeros(x.shape[1], np.float32), np.zeros(x.shape[1], np.float32)
    for row in range(len(x)):
        for i in range(x.shape[1]):
            value = _widen(x[row, i])
            output = value * gain[i] + shift[i]
            passed = _widen(gradient[row, i]) * np.float32((low < output) & (output < high))
            sums[i] += passed
            products[i] += passed * value
    return np.stack((sums, products))


@njit(cache=True, nogil=True)
def _input_gradient(
    x: Bits, gradient: Bits, affine: Floats, bounds: Floats, line: Floats, to_input: Bits
) -> None:
    gain, shift, low, high = affine[0], affine[1], bounds[0], bounds[1]
    slope, offset = line[0], line[1]
    for row in range(len(x)):
        for i in range(x.shape[1]):
            value = _widen(x[row, i])
            output = value * gain[i] + shift[i]
            passed = _widen(gradient[row, i]) * np.float32((low < output) & (output < high))
            to_input[row, i] = _narrow(passed * gain[i] + value * slope[i] + offset[i])
