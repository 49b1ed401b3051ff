"""Compiles each kernel, with its real launch arguments, for GPUs that need not be present."""

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction, mangle_type

from skewbox.model.ops.roi_align import RoiGrid
from skewbox.model.ops.triton_kernels import launch_fft_filter, launch_nms, launch_roi_align


def compile_instead(kernel, *arguments, grid, warmup, num_warps=4, **constants):
    names = zip(kernel.arg_names, arguments, strict=False)
    signature = {name: mangle_type(value) for name, value in names} | dict.fromkeys(
        constants, "constexpr"
    )
    for capability in (80, 90):
        source = triton.compiler.ASTSource(kernel, signature, constants)
        compiled = triton.compile(
            source, GPUTarget("cuda", capability, 32), {"num_warps": num_warps}
        )
        assert compiled.asm["cubin"]
        print(f"{kernel.__name__} sm_{capability}")


JITFunction.run = compile_instead
for samples, channels, dtype, backward in [
    (1, 32, torch.float16, False),
    (2, 256, torch.float32, False),
    (1, 32, torch.bfloat16, True),
]:
    table = torch.zeros(2, 9, channels, dtype=torch.float32 if backward else dtype)
    pooled, grid = torch.zeros(2, 3, 49, channels, dtype=dtype), RoiGrid(4, 4, 7, samples, 56, 0.5)
    launch_roi_align(
        table, torch.ones(2, 3, 5), torch.tensor([64, 64]), pooled, grid, backward=backward
    )
x = torch.zeros(2, 3, 8, 8)
launch_fft_filter(x, torch.zeros(3, 2, 8, 5), torch.zeros(2, 3, 1, 1), x)
launch_nms(torch.zeros(2, 15360, 5), torch.zeros(2, 15360), torch.zeros(2), 0.5)
