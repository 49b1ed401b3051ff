"""Multi-level rotated RoIAlign. One kernel gathers going forward and scatters going back."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from skewbox.model.ops.roi_align import RoiGrid

_MAX_CHANNEL_BLOCK = 64


@triton.jit
def _neighbours(position: tl.tensor, extent: tl.tensor) -> tuple[tl.tensor, ...]:
    """The lower and higher pixel and the weight of each. Both weigh nothing far outside the map."""
    inside = (position >= -1.0) & (position <= extent)
    clamped = tl.where(inside, tl.minimum(tl.maximum(position, 0.0), extent - 1.0), 0.0)
    low = tl.floor(clamped)
    high = tl.minimum(low + 1.0, extent - 1.0)
    low_weight = tl.where(inside, 1.0 - (clamped - low), 0.0)
    return low.to(tl.int32), high.to(tl.int32), low_weight, clamped - low


@triton.jit
def roi_align_kernel(
    table: tl.tensor,
    rois: tl.tensor,
    tile_shape: tl.tensor,
    pooled: tl.tensor,
    roi_count: tl.int32,
    positions: tl.int32,
    finest_size: tl.float32,
    pixel_shift: tl.float32,
    FINEST_STRIDE: tl.constexpr,
    LEVELS: tl.constexpr,
    SIZE: tl.constexpr,
    SAMPLES: tl.constexpr,
    CHANNELS: tl.constexpr,
    CELL_BLOCK: tl.constexpr,
    CHANNEL_BLOCK: tl.constexpr,
    BACKWARD: tl.constexpr,
) -> None:
    roi = tl.program_id(0).to(tl.int64)
    cell = tl.arange(0, CELL_BLOCK)
    channel = tl.program_id(1) * CHANNEL_BLOCK + tl.arange(0, CHANNEL_BLOCK)
    wanted = (cell < SIZE * SIZE)[:, None] & (channel < CHANNELS)[None, :]
    outputs = pooled + roi * (SIZE * SIZE * CHANNELS) + cell[:, None] * CHANNELS + channel[None, :]
    tile_table = table + roi // roi_count * positions * CHANNELS + channel[None, :]

    zeros = tl.zeros([CELL_BLOCK], tl.int32)
    box = rois + roi * 5 + zeros
    w, h, angle = tl.load(box + 2), tl.load(box + 3), tl.load(box + 4)
    tile_height = tl.load(tile_shape + zeros).to(tl.int32)
    tile_width = tl.load(tile_shape + 1 + zeros).to(tl.int32)

    stride, start = zeros + FINEST_STRIDE, zeros
    relative_size = tl.sqrt(w * h) / finest_size + 1e-6
    for level in tl.static_range(1, LEVELS):
        area = ((tile_height + stride - 1) // stride) * ((tile_width + stride - 1) // stride)
        coarser = relative_size >= (1 << level)
        start, stride = (
            tl.where(coarser, start + area, start),
            tl.where(coarser, 2 * stride, stride),
        )
    height, width = (tile_height + stride - 1) // stride, (tile_width + stride - 1) // stride
    scale = 1.0 / stride.to(tl.float32)
    cx, cy = tl.load(box) * scale - pixel_shift, tl.load(box + 1) * scale - pixel_shift
    cos, sin = tl.cos(angle) * scale, tl.sin(angle) * scale

    values = tl.zeros([CELL_BLOCK, CHANNEL_BLOCK], tl.float32)
    if BACKWARD:
        values = tl.load(outputs, wanted, other=0.0).to(tl.float32)
    for sample in tl.static_range(SAMPLES * SAMPLES):
        along = (
            ((cell % SIZE).to(tl.float32) + (sample % SAMPLES + 0.5) / SAMPLES) / SIZE - 0.5
        ) * w
        across = (
            ((cell // SIZE).to(tl.float32) + (sample // SAMPLES + 0.5) / SAMPLES) / SIZE - 0.5
        ) * h
        left, right, left_weight, right_weight = _neighbours(
            cx + along * cos - across * sin, width.to(tl.float32)
        )
        top, bottom, top_weight, bottom_weight = _neighbours(
            cy + along * sin + across * cos, height.to(tl.float32)
        )
        for tap in tl.static_range(4):
            row = start + (bottom if tap // 2 else top) * width + (right if tap % 2 else left)
            weight = (bottom_weight if tap // 2 else top_weight) * (
                right_weight if tap % 2 else left_weight
            )
            weight = weight[:, None] / (SAMPLES * SAMPLES)
            # TensorRT times a plugin on arbitrary bytes, so no input may lead outside the table.
            safe = wanted & ((row >= 0) & (row < positions))[:, None]
            taps = tile_table + row.to(tl.int64)[:, None] * CHANNELS
            if BACKWARD:
                tl.atomic_add(taps, values * weight, safe, sem="relaxed")
            else:
                values += weight * tl.load(taps, safe, other=0.0).to(tl.float32)
    if not BACKWARD:
        tl.store(outputs, values.to(pooled.dtype.element_ty), wanted)


def launch_roi_align(
    table: Tensor,
    rois: Tensor,
    tile_shape: Tensor,
    pooled: Tensor,
    grid: RoiGrid,
    *,
    backward: bool = False,
) -> None:
    """Fills `pooled` from `table`; `backward` adds the gradient `pooled` into a float32 `table`.

    Every tensor is contiguous.
    """
    if not pooled.numel():
        return
    batch, positions, channels = table.shape
    channel_block = min(triton.next_power_of_2(channels), _MAX_CHANNEL_BLOCK)
    roi_align_kernel[batch * rois.shape[1], triton.cdiv(channels, channel_block)](
        table,
        rois.to(torch.float32),
        tile_shape,
        pooled,
        rois.shape[1],
        positions,
        float(grid.finest_size),
        float(grid.pixel_shift),
        FINEST_STRIDE=grid.finest_stride,
        LEVELS=grid.levels,
        SIZE=grid.size,
        SAMPLES=grid.samples,
        CHANNELS=channels,
        CELL_BLOCK=triton.next_power_of_2(grid.size**2),
        CHANNEL_BLOCK=channel_block,
        BACKWARD=backward,
    )
