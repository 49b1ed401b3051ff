"""A fast backward pass for depthwise convolutions on a CPU.

oneDNN has no vectorised one for 5×5 or strided kernels, and its fallback takes over a quarter of a
MobileNet's training step.
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numba import njit
from torch import Tensor, nn

from skewbox.model.boxes import Floats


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
