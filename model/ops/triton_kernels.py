"""The operators' Triton kernels. Each has one launch function, for its torch op and its plugin.

The FFT filter is cuFFT each way, with one pass between for both the filter and the gate. RoIAlign
gathers going forward and scatters going back. NMS has fixed shapes: a bit for each pair, then one
scan for each tile.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from skewbox.model.ops.roi_align_numba import RoiGrid

_BLOCK = 1024

_MAX_CHANNEL_BLOCK = 64

_WORD = tl.constexpr(32)
_ROWS, _PROGRAMS_A_ROW = 64, 4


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


@triton.jit
def _clamp(value: tl.tensor, limit: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(value, -limit), limit)


@triton.jit
def _area_under_edge(
    x0: tl.tensor, y0: tl.tensor, x1: tl.tensor, y1: tl.tensor, right: tl.tensor, top: tl.tensor
) -> tl.tensor:
    """Integrates under an edge as `structures/iou.py` does, but with no branches."""
    start, end = _clamp(x0, right), _clamp(x1, right)
    slope = (y1 - y0) / tl.where(start == end, 1.0, x1 - x0)
    first, last = y0 + slope * (start - x0), y0 + slope * (end - x0)
    low, high = tl.minimum(first, last), tl.maximum(first, last)
    inner_low, inner_high = _clamp(low, top), _clamp(high, top)
    inside = (inner_high - inner_low) * (inner_high + inner_low) * 0.5
    outside = top * (tl.maximum(high - top, 0.0) - tl.maximum(-top - low, 0.0))
    level = inner_low == inner_high
    return (end - start) * tl.where(
        level, inner_low, (inside + outside) / tl.where(level, 1.0, high - low)
    )


@triton.jit
def _overlap_exceeds(a: tl.tensor, b: tl.tensor, max_iou: tl.float32) -> tl.tensor:
    """Compares a column `a` with a row `b` of pointers to boxes, by their IoU."""
    dx, dy = tl.load(b) - tl.load(a), tl.load(b + 1) - tl.load(a + 1)
    right, top = tl.load(a + 2) * 0.5, tl.load(a + 3) * 0.5
    half_w, half_h = tl.load(b + 2) * 0.5, tl.load(b + 3) * 0.5
    cos_a, sin_a = tl.cos(tl.load(a + 4)), tl.sin(tl.load(a + 4))
    cos_b, sin_b = tl.cos(tl.load(b + 4)), tl.sin(tl.load(b + 4))
    x, y = dx * cos_a + dy * sin_a, dy * cos_a - dx * sin_a
    cos, sin = cos_b * cos_a + sin_b * sin_a, sin_b * cos_a - cos_b * sin_a
    ux, uy, vx, vy = cos * half_w, sin * half_w, -sin * half_h, cos * half_h
    shared = tl.abs(
        _area_under_edge(x - ux - vx, y - uy - vy, x + ux - vx, y + uy - vy, right, top)
        + _area_under_edge(x + ux - vx, y + uy - vy, x + ux + vx, y + uy + vy, right, top)
        + _area_under_edge(x + ux + vx, y + uy + vy, x - ux + vx, y - uy + vy, right, top)
        + _area_under_edge(x - ux + vx, y - uy + vy, x - ux - vx, y - uy - vy, right, top)
    )
    return shared * (1.0 + max_iou) > max_iou * 4.0 * (right * top + half_w * half_h)


@triton.jit
def overlap_kernel(
    boxes: tl.tensor,
    groups: tl.tensor,
    counts: tl.tensor,
    rivals: tl.tensor,
    capacity: tl.int32,
    words: tl.int32,
    max_iou: tl.float32,
    ROWS: tl.constexpr,
) -> None:
    """Sets bit j of a box's row of `rivals` when the better box j overlaps it too much."""
    first, tile = tl.program_id(0) * ROWS, tl.program_id(2).to(tl.int64)
    rows, bits = first + tl.arange(0, ROWS), tl.arange(0, _WORD)
    own = tile * capacity + tl.minimum(rows, capacity - 1)[:, None]
    count = tl.load(counts + tile)
    end = tl.where(first < count, tl.minimum(first + ROWS, count), 0)
    word = tl.program_id(1)
    while word * _WORD < end:
        other = tile * capacity + tl.minimum(word * _WORD + bits, capacity - 1)[None, :]
        beaten = _overlap_exceeds(boxes + own * 5, boxes + other * 5, max_iou)
        beaten = beaten & (other < own) & (tl.load(groups + own) == tl.load(groups + other))
        packed = tl.sum(beaten.to(tl.int32) << bits[None, :], axis=1)
        tl.store(rivals + (tile * capacity + rows) * words + word, packed, rows < capacity)
        word += tl.num_programs(1)


@triton.jit
def scan_kernel(
    rivals: tl.tensor,
    counts: tl.tensor,
    keep: tl.tensor,
    capacity: tl.int32,
    words: tl.int32,
    WORD_BLOCK: tl.constexpr,
) -> None:
    """Settles 32 boxes at a time, best first."""
    tile = tl.program_id(0).to(tl.int64)
    count = tl.load(counts + tile)
    bits, columns = tl.arange(0, _WORD), tl.arange(0, WORD_BLOCK)
    kept_words = tl.zeros([WORD_BLOCK], tl.int32)
    word = count * 0
    while word * _WORD < count:
        rows = word * _WORD + bits
        own = rivals + (tile * capacity + rows) * words
        real = rows < count
        earlier = tl.load(
            own[:, None] + columns[None, :], real[:, None] & (columns < word)[None, :], other=0
        )
        alive = real & (tl.max(((earlier & kept_words[None, :]) != 0).to(tl.int32), axis=1) == 0)

        # Within the word, repeat until nothing changes. The only fixed point is the greedy answer.
        neighbours = tl.load(own + word, real, other=0)
        kept = tl.sum(alive.to(tl.int32) << bits)
        previous = kept ^ 1
        while kept != previous:
            previous = kept
            kept = tl.sum((alive & ((neighbours & previous) == 0)).to(tl.int32) << bits)
        kept_words = tl.where(columns == word, kept, kept_words)
        tl.store(keep + tile * capacity + rows, ((kept >> bits) & 1).to(tl.int8), real)
        word += 1


def launch_nms(boxes: Tensor, groups: Tensor, counts: Tensor, max_iou: float) -> Tensor:
    batch, capacity, _ = boxes.shape
    words = triton.cdiv(capacity, _WORD.value)
    rivals = boxes.new_empty((batch, capacity, words), dtype=torch.int32)
    keep = boxes.new_zeros((batch, capacity), dtype=torch.int8)
    boxes, groups, counts = (
        boxes.float().contiguous(),
        groups.int().contiguous(),
        counts.int().contiguous(),
    )
    overlap_kernel[triton.cdiv(capacity, _ROWS), _PROGRAMS_A_ROW, batch](
        boxes, groups, counts, rivals, capacity, words, float(max_iou), ROWS=_ROWS
    )
    scan_kernel[(batch,)](
        rivals, counts, keep, capacity, words, WORD_BLOCK=triton.next_power_of_2(words), num_warps=8
    )
    return keep.bool()
