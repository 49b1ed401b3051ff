"""Which RoIs the second stage trains on, and the object that each stands for."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from skewbox.model.boxes import Flags, Floats, Ints, canonical
from skewbox.model.config import Record
from skewbox.model.data.labelled import Objects
from skewbox.model.overlap import iou_matrix
from skewbox.model.training.anchor_targets import BACKGROUND, IGNORED, label_fits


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
        """Those of a batch, with a first axis for its crops."""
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
    """Up to `count` of `indices`, without repeats, in proportion to `odds`."""
    return indices[np.argsort(rng.exponential(size=len(indices)) / odds)[:count]]


def _shake(boxes: Floats, jitter: float, rng: np.random.Generator) -> Floats:
    along, across, log_w, log_h, turn = rng.normal(0, jitter, (5, len(boxes)))
    cx, cy, w, h, angle = boxes.T
    along, across, cos, sin = along * w, across * h, np.cos(angle), np.sin(angle)
    centre = [cx + along * cos - across * sin, cy + along * sin + across * cos]
    sides = [w * np.exp(1.5 * log_w), h * np.exp(1.5 * log_h)]
    return canonical(np.column_stack([*centre, *sides, angle + 2 * turn * h / w]))
