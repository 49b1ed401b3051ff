"""Which anchors stand for which objects."""

import math

import numpy as np
from numba import njit

from skewbox.model.boxes import Flags, Floats, Ints, bounds, upright_hulls
from skewbox.model.data.labelled import Objects
from skewbox.model.overlap import box_iou, hull_iou, iou_matrix

BACKGROUND, IGNORED = -1, -2

_CANDIDATES, _POSITIVES = 12, 4
# Upright boxes are drawn loosely, so a hull that overlaps one by this much fits it perfectly.
_UPRIGHT_IOU = 0.85


@njit(cache=True, nogil=True)
def label_fit(box: Floats, label: Floats, is_upright: bool) -> float:
    """How well a box fits a label, from 0 to 1. An upright label judges only the box's hull."""
    return min(hull_iou(box, label) / _UPRIGHT_IOU, 1.0) if is_upright else box_iou(box, label)


@njit(cache=True, nogil=True)
def label_fits(boxes: Floats, labels: Floats, upright: Flags) -> Floats:
    """`label_fit` of each box with its counterpart."""
    return np.array([label_fit(boxes[i], labels[i], upright[i]) for i in range(len(boxes))])


def match_by_hull(anchors: Floats, objects: Objects, tile_size: int) -> Ints:
    """Faster R-CNN's rule, on upright hulls: each anchor's object, `BACKGROUND` or `IGNORED`."""
    boxes = np.column_stack([anchors, np.zeros(len(anchors))])
    extents = bounds(boxes)
    inside = np.flatnonzero((extents[:, :2] >= 0).all(1) & (extents[:, 2:] < tile_size).all(1))
    boxes = boxes[inside]
    best_iou, nearest = np.zeros(len(inside)), np.zeros(len(inside), np.int64)
    claimed = np.full(len(inside), IGNORED)
    for index, hull in enumerate(upright_hulls(objects.boxes)):
        ious = iou_matrix(boxes, hull)[:, 0]
        nearest[ious > best_iou] = index
        best_iou = np.maximum(best_iou, ious)
        if ious.max(initial=0) >= 0.3:
            claimed[ious == ious.max()] = index
    chosen = np.select(
        [claimed >= 0, best_iou >= 0.7, best_iou < 0.3], [claimed, nearest, BACKGROUND], IGNORED
    )
    chosen[np.isin(chosen, np.flatnonzero(objects.difficult))] = IGNORED
    matches = np.full(len(anchors), IGNORED)
    matches[inside] = chosen
    return matches


@njit(cache=True, nogil=True)
def match_by_alignment(
    centres: Floats,
    by_row: Ints,
    spacings: Floats,
    proposals: Floats,
    scores: Floats,
    boxes: Floats,
    difficult: Flags,
    upright: Flags,
) -> tuple[Ints, Floats]:
    """Gives each object the few anchors near its centre whose proposals already fit it best.

    Unlike an IoU threshold, this finds anchors for objects of any size and shape. `by_row` sorts
    the anchors by y, and `spacings` is the distance from each to the next on its level. Returns the
    matches and their proposals' IoU.
    """
    matches = np.full(len(centres), BACKGROUND, np.int64)
    ious, claims = np.zeros(len(centres)), np.zeros(len(centres))
    finest, coarsest = spacings.min(), spacings.max()
    sorted_y = centres[by_row, 1]
    for index in range(len(boxes)):
        box = boxes[index]
        reach = max(box[2] / 2, 2 * finest)
        band = by_row[
            np.searchsorted(sorted_y, box[1] - reach) : np.searchsorted(sorted_y, box[1] + reach)
        ]
        distances = _distances(centres, spacings, band, box, finest, coarsest)
        if not len(band):
            continue
        within = distances <= max(1.0, min(distances.min(), 4.0))
        near, distances = band[within], distances[within]
        if difficult[index]:
            for anchor in near:
                if matches[anchor] == BACKGROUND:
                    matches[anchor] = IGNORED
            continue
        nearest = np.argsort(distances)[:_CANDIDATES]
        near, distances = near[nearest], distances[nearest]
        overlaps = np.array([label_fit(proposals[anchor], box, upright[index]) for anchor in near])
        fits = (overlaps + 0.05) ** 2 * (scores[near] + 1e-3) ** 0.3 * np.exp(-distances)
        for rank in np.argsort(-fits)[:_POSITIVES]:
            anchor = near[rank]
            if fits[rank] > claims[anchor]:
                matches[anchor], ious[anchor], claims[anchor] = index, overlaps[rank], fits[rank]
    return matches, ious


@njit(cache=True, nogil=True, fastmath=True)
def _distances(
    centres: Floats, spacings: Floats, anchors: Ints, box: Floats, finest: float, coarsest: float
) -> Floats:
    """Squared distances in the box's own frame: 1 at its edge, and huge on unsuitable levels."""
    size, cos, sin = math.sqrt(box[2] * box[3]), math.cos(box[4]), math.sin(box[4])
    distances = np.empty(len(anchors))
    for i, anchor in enumerate(anchors):
        spacing = spacings[anchor]
        dx, dy = centres[anchor, 0] - box[0], centres[anchor, 1] - box[1]
        along = (dx * cos + dy * sin) / max(box[2] / 2, 0.75 * spacing)
        across = (dy * cos - dx * sin) / max(box[3] / 2, 0.75 * spacing)
        large_enough = spacing == finest or size >= 1.75 * spacing
        small_enough = spacing == coarsest or size <= max(5 * spacing, 36.0)
        distances[i] = along * along + across * across if large_enough and small_enough else 1e9
    return distances
