"""The FFT filter: cuFFT each way, and between them one pass for both the filter and the gate."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 1024


@triton.jit
def filter_kernel(
    spectrum: tl.tensor,
    response: tl.tensor,
    gate: tl.tensor,
    channels: tl.int32,
    bins: tl.int32,
    BLOCK: tl.constexpr,
) -> None:
    plane = tl.program_id(0).to(tl.int64)
    index = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    wanted = index < bins
    pairs = spectrum + (plane * bins + index)[:, None] * 2 + tl.arange(0, 2)[None, :]
    real, imaginary = tl.split(tl.load(pairs, wanted[:, None], other=0.0))
    own = response + plane % channels * 2 * bins + index
    gain = tl.load(gate + plane)
    by_real = gain * tl.load(own, wanted, other=0.0)
    by_imaginary = gain * tl.load(own + bins, wanted, other=0.0)
    product = tl.join(
        real * by_real - imaginary * by_imaginary, real * by_imaginary + imaginary * by_real
    )
    tl.store(pairs, product, wanted[:, None])


def launch_fft_filter(x: Tensor, response: Tensor, gate: Tensor, filtered: Tensor) -> None:
    """Fills `filtered`. All four are float32."""
    batch, channels, height, width = x.shape
    spectrum = torch.view_as_real(torch.fft.rfft2(x).contiguous())
    bins = height * (width // 2 + 1)
    filter_kernel[batch * channels, triton.cdiv(bins, _BLOCK)](
        spectrum, response.contiguous(), gate.contiguous(), channels, bins, BLOCK=_BLOCK
    )
    filtered.copy_(torch.fft.irfft2(torch.view_as_complex(spectrum), s=(height, width)))
