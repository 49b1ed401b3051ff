"""Average precision of rotated boxes, by the PASCAL VOC rules that DOTA uses."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import shapely

from skewbox.model.config import SCORE_FLOOR
from skewbox.model.data.samples import Objects
from skewbox.model.structures.boxes import Flags, Floats, Ints, bounds
from skewbox.model.structures.detections import Detections
from skewbox.model.structures.iou import paired_iou

MIN_IOU = 0.5
STRICTER_IOUS = np.arange(50, 100, 5) / 100


@dataclass(frozen=True)
class Ranking:
    """One class's detections, best first, each with the object that it overlaps most."""

    scores: Floats
    ious: Floats
    # The object's number, and whether it is difficult. Both mean nothing at an IoU of zero.
    nearest: Ints
    difficult: Flags
    # Without the difficult ones.
    object_count: int

    def judge(self, min_iou: float = MIN_IOU) -> tuple[Floats, Flags]:
        """Scores, and which were first to find their object. Difficult objects' are left out."""
        close = self.ious >= min_iou
        hits = np.zeros(len(close), bool)
        hits[np.flatnonzero(close)[np.unique(self.nearest[close], return_index=True)[1]]] = True
        counted = ~(close & self.difficult)
        return self.scores[counted], hits[counted]

    def curve(self, min_iou: float = MIN_IOU) -> tuple[Floats, Floats]:
        """Each recall that is reached, and the best precision at that recall or a higher one."""
        ranks = np.flatnonzero(self.judge(min_iou)[1]) + 1
        found = np.arange(1, len(ranks) + 1)
        return found / self.object_count, np.maximum.accumulate((found / ranks)[::-1])[::-1]

    def average_precision(self, min_iou: float = MIN_IOU) -> float:
        """The area under the curve (VOC 2012)."""
        return float(self.curve(min_iou)[1].sum() / self.object_count)

    def eleven_point_precision(self) -> float:
        """The curve's mean at recalls of 0, 0.1, ... 1 (VOC 2007)."""
        recall, precision = self.curve()
        return float(np.append(precision, 0)[np.searchsorted(recall, np.arange(11) / 10)].mean())

    def precision_over_ious(self) -> float:
        """The mean of the average precisions at IoUs of 0.5, 0.55, ... 0.95."""
        return float(np.mean([self.average_precision(iou) for iou in STRICTER_IOUS]))

    def f1(self, min_scores: Floats) -> Floats:
        scores, hits = self.judge()
        reported = np.searchsorted(-scores, -min_scores, side="right")
        return 2 * np.append(0, np.cumsum(hits))[reported] / (reported + self.object_count)


def rank_by_class(images: Sequence[tuple[Detections, Objects]]) -> dict[int, Ranking]:
    """A ranking for each class that has an object which is not difficult."""
    found = Detections.join([own for own, _ in images])
    labels = np.concatenate([objects.labels for _, objects in images])
    difficult = np.concatenate([objects.difficult for _, objects in images])
    firsts = np.cumsum([0, *(len(objects) for _, objects in images)])
    matches = [
        best_overlaps(own, Detections(t.boxes, np.ones(len(t)), t.labels)) for own, t in images
    ]
    ious = np.concatenate([own for own, _ in matches])
    nearest = np.concatenate(
        [(own + first) * (iou > 0) for (iou, own), first in zip(matches, firsts, strict=False)]
    )
    order, rankings = np.argsort(-found.scores, kind="stable"), {}
    for label, count in zip(*np.unique(labels[~difficult], return_counts=True), strict=True):
        own = order[found.labels[order] == label]
        rankings[int(label)] = Ranking(
            found.scores[own], ious[own], nearest[own], difficult[nearest[own]], int(count)
        )
    return rankings


def best_threshold(rankings: Sequence[Ranking]) -> float:
    """The score with the best F1, averaged over classes by the square root of their size."""
    thresholds = np.arange(round(SCORE_FLOOR * 100), 100) / 100
    f1 = np.sum([r.f1(thresholds) * r.object_count**0.5 for r in rankings], axis=0)
    # Few objects leave a wide tie, whose middle is safest.
    best = thresholds[f1 == f1.max()]
    return float(best[len(best) // 2])


def best_overlaps(found: Detections, others: Detections) -> tuple[Floats, Ints]:
    """Finds each box's best IoU with one of `others` in its class, and that one's row."""
    tree = shapely.STRtree(shapely.box(*bounds(others.boxes).T))
    pairs = tree.query(shapely.box(*bounds(found.boxes).T))
    rows, columns = pairs[:, found.labels[pairs[0]] == others.labels[pairs[1]]]
    overlaps = paired_iou(found.boxes[rows], others.boxes[columns])
    order = np.lexsort((columns, -overlaps))
    best = order[np.unique(rows[order], return_index=True)[1]]
    ious, nearest = np.zeros(len(found)), np.zeros(len(found), np.int64)
    ious[rows[best]], nearest[rows[best]] = overlaps[best], columns[best]
    return ious, nearest
