"""Exact overlap of rotated boxes, in float64, for merging, target assignment and scoring."""

import math

import numpy as np
from numba import njit
from numpy.typing import ArrayLike

from skewbox.model.structures.boxes import Floats, as_boxes


@njit(cache=True, nogil=True, inline="always")
def _area_under_edge(x0: float, y0: float, x1: float, y1: float, right: float, top: float) -> float:
    """The integral of y dx along an edge, with x cut to ±right and y clamped to ±top."""
    start, end = min(max(x0, -right), right), min(max(x1, -right), right)
    if start == end:
        return 0.0
    slope = (y1 - y0) / (x1 - x0)
    first, last = y0 + slope * (start - x0), y0 + slope * (end - x0)
    low, high = min(first, last), max(first, last)
    inner_low, inner_high = min(max(low, -top), top), min(max(high, -top), top)
    if inner_low == inner_high:
        return (end - start) * inner_low
    inside = (inner_high - inner_low) * (inner_high + inner_low) / 2
    outside = top * (max(high - top, 0.0) - max(-top - low, 0.0))
    return (end - start) * (inside + outside) / (high - low)


@njit(cache=True, nogil=True)
def intersection_area(a: Floats, b: Floats) -> float:
    """The area that two boxes share.

    In the frame of `a`, clamping the outline of `b` to `a` leaves the outline of their
    intersection. Its area is continuous in every input, so coincident edges need no special case.
    """
    dx, dy = b[0] - a[0], b[1] - a[1]
    cos, sin = math.cos(a[4]), math.sin(a[4])
    x, y = dx * cos + dy * sin, dy * cos - dx * sin
    cos, sin = math.cos(b[4] - a[4]), math.sin(b[4] - a[4])
    ux, uy, vx, vy = cos * b[2] / 2, sin * b[2] / 2, -sin * b[3] / 2, cos * b[3] / 2
    xs = (x - ux - vx, x + ux - vx, x + ux + vx, x - ux + vx)
    ys = (y - uy - vy, y + uy - vy, y + uy + vy, y - uy + vy)
    area = 0.0
    for i in range(4):
        area += _area_under_edge(xs[i - 1], ys[i - 1], xs[i], ys[i], a[2] / 2, a[3] / 2)
    # Apart, the edges' terms cancel only to rounding.
    if abs(area) < 1e-12 * a[2] * a[3]:
        return 0.0
    return min(abs(area), a[2] * a[3], b[2] * b[3])


@njit(cache=True, nogil=True)
def box_iou(a: Floats, b: Floats) -> float:
    shared = intersection_area(a, b)
    return shared / (a[2] * a[3] + b[2] * b[3] - shared) if shared > 0 else 0.0


@njit(cache=True, nogil=True)
def hull_iou(a: Floats, b: Floats) -> float:
    """The IoU of `b` with the smallest box round `a` whose sides are parallel to its own."""
    cos, sin = abs(math.cos(a[4] - b[4])), abs(math.sin(a[4] - b[4]))
    sides = a[2] * cos + a[3] * sin, a[2] * sin + a[3] * cos
    return box_iou(np.array([a[0], a[1], sides[0], sides[1], b[4]]), b)


@njit(cache=True, nogil=True)
def _iou_matrix(first: Floats, second: Floats) -> Floats:
    ious = np.zeros((len(first), len(second)))
    radii = np.hypot(second[:, 2], second[:, 3]) / 2
    for i in range(len(first)):
        x, y, radius = first[i, 0], first[i, 1], math.hypot(first[i, 2], first[i, 3]) / 2
        for j in range(len(second)):
            if (second[j, 0] - x) ** 2 + (second[j, 1] - y) ** 2 < (radius + radii[j]) ** 2:
                ious[i, j] = box_iou(first[i], second[j])
    return ious


@njit(cache=True, nogil=True)
def _paired_intersections(first: Floats, second: Floats) -> Floats:
    areas = np.empty(len(first))
    for i in range(len(first)):
        areas[i] = intersection_area(first[i], second[i])
    return areas


def iou_matrix(first: ArrayLike, second: ArrayLike) -> Floats:
    """Computes the (N, M) IoU of every box with every other."""
    return _iou_matrix(as_boxes(first), as_boxes(second))


def paired_intersections(first: ArrayLike, second: ArrayLike) -> Floats:
    """Computes the area that each box shares with its counterpart, or with one box for all."""
    boxes = as_boxes(first)
    return _paired_intersections(boxes, np.broadcast_to(as_boxes(second), boxes.shape).copy())


def paired_iou(first: ArrayLike, second: ArrayLike) -> Floats:
    """Computes the IoU of each box with its counterpart."""
    shared = paired_intersections(first, second)
    union = as_boxes(first)[:, 2:4].prod(axis=1) + as_boxes(second)[:, 2:4].prod(axis=1) - shared
    return np.divide(shared, union, out=np.zeros_like(shared), where=shared > 0)
