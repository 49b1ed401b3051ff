"""Scored, labelled boxes, and the choice of them from the network's outputs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from skewbox.model.config import SCORE_FLOOR, Selection
from skewbox.model.structures.boxes import Flags, Floats, Ints, as_boxes, upright_hulls
from skewbox.model.structures.nms import rotated_nms

_SAME_OBJECT_IOU = 0.6


@dataclass(frozen=True)
class Detections:
    """A table of boxes (N, 5), scores (N,) and class indices (N,), which indexes by row."""

    boxes: Floats
    scores: Floats
    labels: Ints
    # Further values of each row, by name. They follow it through indexing and joining.
    columns: Mapping[str, NDArray] = field(default_factory=dict)

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        """Concatenates tables that have the same columns."""
        names = parts[0].columns if parts else ()
        return cls(
            np.concatenate([np.empty((0, 5)), *(part.boxes for part in parts)]),
            np.concatenate([np.empty(0), *(part.scores for part in parts)]),
            np.concatenate([np.empty(0, np.int64), *(part.labels for part in parts)]),
            {name: np.concatenate([part.columns[name] for part in parts]) for name in names},
        )

    def with_columns(self, **columns: NDArray) -> Self:
        return replace(self, columns={**self.columns, **columns})

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, chosen: Ints | Flags | slice) -> Self:
        columns = {name: values[chosen] for name, values in self.columns.items()}
        return type(self)(self.boxes[chosen], self.scores[chosen], self.labels[chosen], columns)


def head_of(proposals: Any) -> Any:
    """Tells which of a model's heads made each proposal. Takes arrays or tensors.

    Its angle has that many whole turns added, which leave the box as it is. The head that made a
    proposal is the one that refines it, and no other's proposals suppress it.
    """
    return (proposals[..., 4] / math.tau).round()


def is_usable(boxes: Any, scores: Any, selection: Selection) -> Any:
    """Which proposals are worth refining. Takes arrays or tensors."""
    return (scores > selection.min_proposal_score) & (boxes[..., 3] > selection.min_proposal_side)


def select_proposals(boxes: Floats, scores: Floats, selection: Selection) -> tuple[Floats, Floats]:
    """One tile's distinct proposals and their scores, best first and without a cap.

    Takes boxes (levels, count, 5) and scores (levels, count).
    """
    levels, places = np.nonzero(is_usable(boxes, scores, selection))
    boxes, scores = boxes[levels, places], scores[levels, places]
    rotated = selection.rotated_proposal_nms
    shapes, groups = (boxes, head_of(boxes)) if rotated else (upright_hulls(boxes), levels)
    kept = rotated_nms(shapes, scores, groups, max_iou=selection.proposal_max_iou)
    return boxes[kept], scores[kept]


def select_detections(
    boxes: Floats,
    class_scores: Floats,
    proposal_scores: Floats,
    selection: Selection,
    added_heads: Sequence[Sequence[int]] = (),
) -> Detections:
    """Every class of every refined box that scores, after NMS within each class, best first."""
    heads = np.zeros(class_scores.shape[1], np.int64)
    for place, own in enumerate(added_heads, start=1):
        heads[list(own)] = place
    totals, power = class_scores.sum(axis=1, keepdims=True), selection.share_power
    class_scores = class_scores**power * totals ** (1 - power)
    scores = (
        class_scores**selection.class_power * proposal_scores[:, None] ** selection.proposal_power
    )
    rois, labels = np.nonzero((class_scores > selection.min_class_score) & (scores > SCORE_FLOOR))
    found = Detections(as_boxes(boxes[rois]), scores[rois, labels].astype(np.float64), labels)
    found = found[rotated_nms(found.boxes, found.scores, found.labels, max_iou=selection.max_iou)]
    return _demote_second_labels(found, heads[found.labels], selection)


def _demote_second_labels(found: Detections, heads: Ints, selection: Selection) -> Detections:
    """Lowers an object's second class, so that a van is not both a car and a lorry.

    An added head has never seen the other heads' objects, so it has no say in their scores.
    """
    factor, ceiling = selection.second_label_factor, selection.second_label_ceiling
    if factor == 1 and ceiling is None:
        return found
    first = rotated_nms(found.boxes, found.scores, heads, max_iou=_SAME_OBJECT_IOU)
    scores = found.scores * factor
    if ceiling is not None:
        scores = ceiling * np.tanh(scores / ceiling)
    scores[first] = found.scores[first]
    order = np.argsort(-scores, kind="stable")
    return replace(found, scores=scores)[order[scores[order] > SCORE_FLOOR]]
