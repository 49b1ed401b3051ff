"""Assigns anchors and RoIs to objects, and samples those that a step trains on."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numba import njit

from skewbox.model.config import Record
from skewbox.model.data.samples import Objects
from skewbox.model.structures.boxes import Flags, Floats, Ints, bounds, canonical, upright_hulls
from skewbox.model.structures.iou import box_iou, hull_iou, iou_matrix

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
    """Applies `label_fit` to each box and its counterpart."""
    return np.array([label_fit(boxes[i], labels[i], upright[i]) for i in range(len(boxes))])


def match_by_hull(anchors: Floats, objects: Objects, tile_size: int) -> Ints:
    """Gives each anchor its object, `BACKGROUND` or `IGNORED`, by Faster R-CNN's rule on hulls."""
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


class RoiSampling(Record):
    count: int = 512
    positive_share: float = 0.25
    positive_iou: float = 0.5
    # How far the truth is shaken before it joins the proposals, as a share of its size.
    jitter: float = 0.0
    # Favours rare classes among positives, and high-scoring proposals among negatives.
    prefer_informative: bool = False


@dataclass(frozen=True)
class RoiTargets:
    """Exactly `count` RoIs, each with its object's box and its class, `BACKGROUND` or `IGNORED`."""

    rois: Floats
    boxes: Floats
    labels: Ints
    upright: Flags

    @classmethod
    def stack(cls, crops: Sequence[Self]) -> Self:
        """Stacks those of a batch, with a first axis for its crops."""
        return cls(*map(np.stack, zip(*(vars(own).values() for own in crops), strict=True)))


def sample_rois(
    proposals: Floats, objects: Objects, sampling: RoiSampling, rng: np.random.Generator
) -> RoiTargets:
    """Samples from `proposals`, which are ordered best first, and from the truth itself."""
    truth = _shake(objects.boxes[~objects.difficult & ~objects.upright], sampling.jitter, rng)
    candidates = np.concatenate([proposals, truth])
    boxes, labels = candidates.copy(), np.full(len(candidates), BACKGROUND)
    upright = np.zeros(len(candidates), bool)
    if len(objects):
        ious = iou_matrix(candidates, objects.boxes)
        rows, columns = np.nonzero((ious > 0) & objects.upright)
        enclosing = objects[columns]
        ious[rows, columns] = label_fits(candidates[rows], enclosing.boxes, enclosing.upright)
        matched = ious.max(axis=1) >= sampling.positive_iou
        nearest = objects[ious.argmax(axis=1)[matched]]
        boxes[matched], upright[matched] = nearest.boxes, nearest.upright
        labels[matched] = np.where(nearest.difficult, IGNORED, nearest.labels)

    positives: Ints = np.flatnonzero(labels >= 0)
    negatives: Ints = np.flatnonzero(labels == BACKGROUND)
    positive_odds, negative_odds = np.ones(len(positives)), np.ones(len(negatives))
    if sampling.prefer_informative:
        positive_odds = 1 / np.bincount(labels[positives])[labels[positives]]
        negative_odds = 1 / (np.arange(len(negatives)) + 10.0)
    positives = _choose(
        positives, positive_odds, round(sampling.count * sampling.positive_share), rng
    )
    negatives = _choose(negatives, negative_odds, sampling.count - len(positives), rng)

    chosen = np.concatenate([positives, negatives])
    padding = sampling.count - len(chosen)
    return RoiTargets(
        rois=np.pad(candidates[chosen], [(0, padding), (0, 0)], constant_values=1),
        boxes=np.pad(boxes[chosen], [(0, padding), (0, 0)], constant_values=1),
        labels=np.pad(labels[chosen], (0, padding), constant_values=IGNORED),
        upright=np.pad(upright[chosen], (0, padding)),
    )


def _choose(indices: Ints, odds: Floats, count: int, rng: np.random.Generator) -> Ints:
    """Draws up to `count` of `indices`, without repeats, in proportion to `odds`."""
    return indices[np.argsort(rng.exponential(size=len(indices)) / odds)[:count]]


def _shake(boxes: Floats, jitter: float, rng: np.random.Generator) -> Floats:
    along, across, log_w, log_h, turn = rng.normal(0, jitter, (5, len(boxes)))
    cx, cy, w, h, angle = boxes.T
    along, across, cos, sin = along * w, across * h, np.cos(angle), np.sin(angle)
    centre = [cx + along * cos - across * sin, cy + along * sin + across * cos]
    sides = [w * np.exp(1.5 * log_w), h * np.exp(1.5 * log_h)]
    return canonical(np.column_stack([*centre, *sides, angle + 2 * turn * h / w]))
