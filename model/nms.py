"""Greedy rotated non-maximum suppression over a grid index, so its cost follows the box count."""

import numpy as np
from numba import njit
from numpy.typing import ArrayLike

from skewbox.model.boxes import Flags, Floats, Ints, as_boxes, bounds
from skewbox.model.overlap import intersection_area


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
    ranked = as_boxes(boxes)[order]
    extents = bounds(ranked)
    cover = np.ones(len(order)) if max_cover is None else max_cover[order].astype(np.float64)
    kept = _suppress(
        ranked, extents, _grid_cells(extents), groups[order].astype(np.int64), max_iou, cover
    )
    return order[kept]


def _grid_cells(extents: Floats) -> Ints:
    """The first and last column and row that each extent touches, on a grid of O(N) cells."""
    shifted = extents - np.tile(extents[:, :2].min(axis=0), 2)
    width, height = shifted[:, 2:].max(axis=0)
    count = len(extents)
    typical = np.sqrt(np.mean((extents[:, 2:] - extents[:, :2]) ** 2))
    side = max(typical, np.sqrt(width * height / count) / 2, max(width, height) / count, 1e-9)
    return (shifted / side).astype(np.int64)


@njit(cache=True, nogil=True)
def _suppress(
    boxes: Floats, extents: Floats, cells: Ints, groups: Ints, max_iou: float, max_cover: Floats
) -> Flags:
    # Each cell holds a linked list of the kept boxes that touch it.
    newest = np.full((cells[:, 3].max() + 1, cells[:, 2].max() + 1), -1, np.int64)
    capacity = ((cells[:, 2] - cells[:, 0] + 1) * (cells[:, 3] - cells[:, 1] + 1)).sum()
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
