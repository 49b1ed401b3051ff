"""Non-maximum suppression of rotated boxes: by IoU over a grid index, and by ProbIoU for YOLO."""

import math

import numpy as np
from numba import njit
from numpy.typing import ArrayLike

from skewbox.model.structures.boxes import Flags, Floats, Ints, as_boxes
from skewbox.model.structures.iou import intersection_area


def rotated_nms(
    boxes: ArrayLike,
    scores: Floats,
    groups: Ints,
    *,
    max_iou: float,
    max_cover: Floats | None = None,
) -> Ints:
    """Indices of the boxes to keep, best first. Boxes compete only within a group.

    A box is dropped when its IoU with a better box exceeds `max_iou`, or when a better box covers
    a greater share of it than its own `max_cover`.
    """
    order = np.argsort(-scores, kind="stable")
    if len(order) < 2:
        return order
    cover = np.ones(len(order)) if max_cover is None else max_cover[order].astype(np.float64)
    return order[_suppress(as_boxes(boxes)[order], groups[order].astype(np.int64), max_iou, cover)]


@njit(cache=True, nogil=True)
def _index(boxes: Floats) -> tuple[Floats, Ints, int, int, int]:
    """Each box's bounds, and the first and last column and row that it touches in a grid.

    Also the grid's O(N) rows and columns, and the count of touches. In NumPy, the calls alone would
    cost more than a small tile's NMS.
    """
    count, squares = len(boxes), 0.0
    extents, cells = np.empty((count, 4)), np.empty((count, 4), np.int64)
    left = top = math.inf
    right = bottom = -math.inf
    for i in range(count):
        cx, cy, w, h, angle = boxes[i]
        cos, sin = abs(math.cos(angle)), abs(math.sin(angle))
        across, down = (w * cos + h * sin) / 2, (w * sin + h * cos) / 2
        extents[i, 0], extents[i, 2] = cx - across, cx + across
        extents[i, 1], extents[i, 3] = cy - down, cy + down
        left, right = min(left, cx - across), max(right, cx + across)
        top, bottom = min(top, cy - down), max(bottom, cy + down)
        if not (math.isfinite(cx + cy + across) and min(w, h) >= 0):
            raise ValueError("a box is not finite, or has a negative side")
        squares += 2 * (across**2 + down**2)
    width, height, touches = right - left, bottom - top, 0
    side = math.sqrt(max(squares, width * height / 4) / count)
    side = max(side, max(width, height) / count, 1e-9)
    for i in range(count):
        for edge in range(4):
            cells[i, edge] = int((extents[i, edge] - (top if edge % 2 else left)) / side)
        touches += (cells[i, 2] - cells[i, 0] + 1) * (cells[i, 3] - cells[i, 1] + 1)
    return extents, cells, int(height / side) + 1, int(width / side) + 1, touches


@njit(cache=True, nogil=True)
def _suppress(boxes: Floats, groups: Ints, max_iou: float, max_cover: Floats) -> Flags:
    extents, cells, height, width, capacity = _index(boxes)
    # Each cell holds a linked list of the kept boxes that touch it.
    newest = np.full((height, width), -1, np.int64)
    member, older = np.empty(capacity, np.int64), np.empty(capacity, np.int64)
    last_compared = np.full(len(boxes), -1, np.int64)
    kept = np.ones(len(boxes), np.bool_)
    used = 0
    for i in range(len(boxes)):
        rows, columns = range(cells[i, 1], cells[i, 3] + 1), range(cells[i, 0], cells[i, 2] + 1)
        for row in rows:
            for column in columns:
                link = newest[row, column]
                while link >= 0 and kept[i]:
                    rival, link = member[link], older[link]
                    if last_compared[rival] != i and groups[rival] == groups[i]:
                        last_compared[rival] = i
                        kept[i] = not _gives_way(boxes, extents, i, rival, max_iou, max_cover[i])
        if kept[i]:
            for row in rows:
                for column in columns:
                    member[used], older[used] = i, newest[row, column]
                    newest[row, column] = used
                    used += 1
    return kept


@njit(cache=True, nogil=True, inline="always")
def _gives_way(
    boxes: Floats, extents: Floats, i: int, rival: int, max_iou: float, max_cover: float
) -> bool:
    area, rival_area = boxes[i, 2] * boxes[i, 3], boxes[rival, 2] * boxes[rival, 3]
    allowed = min(max_iou * (area + rival_area) / (1 + max_iou), max_cover * area)
    # The upright extents bound the intersection, which settles most pairs cheaply.
    width = min(extents[i, 2], extents[rival, 2]) - max(extents[i, 0], extents[rival, 0])
    height = min(extents[i, 3], extents[rival, 3]) - max(extents[i, 1], extents[rival, 1])
    if width <= 0 or width * height <= allowed:
        return False
    return intersection_area(boxes[i], boxes[rival]) > allowed


def probiou_nms(boxes: Floats, scores: Floats, groups: Ints, max_likeness: float) -> Ints:
    """Indices, best first, of the boxes that resemble no better one of their group, kept or not."""
    order = np.argsort(-scores, kind="stable")
    ranks = np.argsort(boxes[order, 0])
    x, y, w, h, angle = boxes[order[ranks]].T
    along, across, cos, sin = w**2 / 12, h**2 / 12, np.cos(angle), np.sin(angle)
    xx, yy = along * cos**2 + across * sin**2, along * sin**2 + across * cos**2
    gaussians = np.stack([x, y, xx, yy, (along - across) * cos * sin, w * h / 12], axis=1)
    limit = -math.log(1 - (1 - max_likeness) ** 2)
    kept = _unrivalled(np.ascontiguousarray(gaussians), ranks, groups[order[ranks]], limit)
    return order[np.sort(ranks[kept])]


@njit(cache=True, nogil=True)
def _unrivalled(gaussians: Floats, ranks: Ints, groups: Ints, limit: float) -> Flags:
    """Takes them from left to right. Rivals are within `limit` by Bhattacharyya distance."""
    kept = np.ones(len(ranks), np.bool_)
    # A rival's variance is at most `spread` times a box's own, which bounds how far off it lies.
    spread = (math.exp(2 * limit) + math.sqrt(math.exp(4 * limit) - 1)) ** 2
    reach = 4 * limit * (1 + spread)
    for i in range(len(ranks)):
        x, y, xx, yy, xy, size = gaussians[i]
        for j in range(i + 1, len(ranks)):
            dx, dy = gaussians[j, 0] - x, gaussians[j, 1] - y
            if dx * dx > reach * xx:
                break
            worse = i if ranks[i] > ranks[j] else j
            if dy * dy > reach * yy or groups[i] != groups[j] or not kept[worse]:
                continue
            a, b, c = xx + gaussians[j, 2], yy + gaussians[j, 3], xy + gaussians[j, 4]
            volume = max(a * b - c * c, 1e-12)
            shift = (b * dx * dx + a * dy * dy - 2 * c * dx * dy) / (4 * volume)
            if shift + math.log(volume / (4 * size * gaussians[j, 5] + 1e-12)) / 2 < limit:
                kept[worse] = False
    return kept
