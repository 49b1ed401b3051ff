"""The suppression that YOLO-OBB models expect, which takes each box for a Gaussian.

The likeness of two boxes is one minus their Hellinger distance, also known as ProbIoU.
"""

import math

import numpy as np
from numba import njit

from skewbox.model.boxes import Flags, Floats, Ints


def gaussian_nms(boxes: Floats, scores: Floats, groups: Ints, max_likeness: float) -> Ints:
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
