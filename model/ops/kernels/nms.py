"""Greedy rotated NMS with fixed shapes: a bit for each pair, then one scan for each tile."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_WORD = tl.constexpr(32)
_ROWS, _PROGRAMS_A_ROW = 64, 4


@triton.jit
def _clamp(value: tl.tensor, limit: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(value, -limit), limit)


@triton.jit
def _area_under_edge(
    x0: tl.tensor, y0: tl.tensor, x1: tl.tensor, y1: tl.tensor, right: tl.tensor, top: tl.tensor
) -> tl.tensor:
    """`skewbox.model.overlap` explains the method. This form has no branches."""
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
    """For a column `a` and a row `b` of pointers to boxes."""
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
