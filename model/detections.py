"""Scored, labelled boxes, and the choice of them from the network's outputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from skewbox.model.boxes import Flags, Floats, Ints, as_boxes, upright_hulls
from skewbox.model.config import SCORE_FLOOR, Selection
from skewbox.model.nms import rotated_nms


@dataclass(frozen=True)
class Detections:
    """Boxes (N, 5), scores (N,) and class indices (N,)."""

    boxes: Floats
    scores: Floats
    labels: Ints

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        return cls(
            np.concatenate([np.empty((0, 5)), *(part.boxes for part in parts)]),
            np.concatenate([np.empty(0), *(part.scores for part in parts)]),
            np.concatenate([np.empty(0, np.int64), *(part.labels for part in parts)]),
        )

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, chosen: Ints | Flags | slice) -> Self:
        return type(self)(self.boxes[chosen], self.scores[chosen], self.labels[chosen])


def select_proposals(boxes: Floats, scores: Floats, levels: Ints, selection: Selection) -> Ints:
    """Indices of one tile's distinct proposals that score, best first and without a cap."""
    has_area = boxes[:, 3] > selection.min_proposal_side
    scoring = np.flatnonzero((scores >= selection.min_proposal_score) & has_area)
    groups: Ints
    if selection.rotated_proposal_nms:
        shapes, groups = boxes[scoring], np.zeros_like(scoring)
    else:
        shapes, groups = upright_hulls(boxes[scoring]), levels[scoring]
    return scoring[rotated_nms(shapes, scores[scoring], groups, max_iou=selection.proposal_max_iou)]


def select_detections(
    boxes: Floats, class_scores: Floats, proposal_scores: Floats, selection: Selection
) -> Detections:
    """Every class of every refined box that scores, after NMS within each class, best first."""
    scores = (
        class_scores**selection.class_power * proposal_scores[:, None] ** selection.proposal_power
    )
    rois, labels = np.nonzero((class_scores > SCORE_FLOOR) & (scores > SCORE_FLOOR))
    found = Detections(as_boxes(boxes[rois]), scores[rois, labels].astype(np.float64), labels)
    return found[rotated_nms(found.boxes, found.scores, found.labels, max_iou=selection.max_iou)]
