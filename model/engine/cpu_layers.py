"""Faster forms of two layers, for training on a CPU.

oneDNN has no vectorised backward pass for 5×5 or strided depthwise convolutions, and PyTorch's
batch norm and ReLU6 make passes over memory that can be shared. Each takes a quarter of a step.
"""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numba import njit
from numpy.typing import NDArray
from torch import Tensor, nn

from skewbox.model.structures.boxes import Floats

# The bits of bfloat16 values, which are the upper half of a float32's.
Bits = NDArray[np.uint16]
# Rows of channels are laid end to end up to this length, since short loops do not vectorise.
_ROW = 512


def speed_up_depthwise_gradients(model: nn.Module) -> None:
    """Swaps the backward pass of the slow convolutions. Weights and results stay as they are."""
    for conv in model.modules():
        if (
            type(conv) is nn.Conv2d
            and conv.groups == conv.in_channels == conv.out_channels
            and conv.bias is None
            and conv.dilation == (1, 1)
            and conv.padding == (conv.kernel_size[0] // 2,) * 2
            and (conv.kernel_size[0] > 3 or conv.stride[0] > 1)
        ):
            conv.__class__ = _DepthwiseConv


class _DepthwiseConv(nn.Conv2d):
    def forward(self, x: Tensor) -> Tensor:
        return _Convolve.apply(x, self.weight.to(x.dtype), self.stride[0])


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, stride: int) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.stride = stride
        return F.conv2d(x, weight, None, stride, weight.shape[2] // 2, 1, x.shape[1])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        to_input, to_weight = _gradients(*ctx.saved_tensors, gradient, ctx.stride)
        return to_input, to_weight, None


@torch.library.custom_op("skewbox::depthwise_gradients", mutates_args=())
def _gradients(x: Tensor, weight: Tensor, gradient: Tensor, stride: int) -> tuple[Tensor, Tensor]:
    def plain(tensor: Tensor, *axes: int) -> Floats:
        return tensor.detach().permute(axes).float().contiguous().numpy()

    maps = plain(x, 0, 2, 3, 1), plain(gradient, 0, 2, 3, 1)
    to_input, to_weight = map(
        torch.from_numpy, _spread(*maps, plain(weight[:, 0], 1, 2, 0), stride)
    )
    return (
        torch.empty_like(x).copy_(to_input.permute(0, 3, 1, 2)),
        torch.empty_like(weight).copy_(to_weight.permute(2, 0, 1)[:, None]),
    )


@_gradients.register_fake
def _shapes(x: Tensor, weight: Tensor, gradient: Tensor, stride: int) -> tuple[Tensor, Tensor]:
    return torch.empty_like(x), torch.empty_like(weight)


@njit(cache=True, nogil=True, fastmath=True)
def _spread(x: Floats, gradient: Floats, weight: Floats, stride: int) -> tuple[Floats, Floats]:
    """Gradients of `x` (B, H, W, C) and of `weight` (size, size, C)."""
    batch, rows, columns, channels = gradient.shape
    size = len(weight)
    to_input, to_weight = np.zeros_like(x), np.zeros_like(weight)
    for image in range(batch):
        for row in range(rows):
            top = row * stride - size // 2
            for column in range(columns):
                left = column * stride - size // 2
                for i in range(max(0, -top), min(size, x.shape[1] - top)):
                    for j in range(max(0, -left), min(size, x.shape[2] - left)):
                        # Unsigned indices skip numba's test for negative ones, which stops SIMD.
                        y, u = np.uint64(top + i), np.uint64(left + j)
                        for c in range(channels):
                            to_weight[i, j, c] += (
                                x[image, y, u, c] * gradient[image, row, column, c]
                            )
                        for c in range(channels):
                            to_input[image, y, u, c] += (
                                weight[i, j, c] * gradient[image, row, column, c]
                            )
    return to_input, to_weight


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
