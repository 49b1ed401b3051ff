"""Average precision of rotated boxes, by the PASCAL VOC rules that DOTA uses."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from skewbox.model.boxes import Flags, Floats
from skewbox.model.config import SCORE_FLOOR
from skewbox.model.data.labelled import Objects
from skewbox.model.detections import Detections
from skewbox.model.overlap import iou_matrix

MIN_IOU = 0.5
_ROWS_AT_ONCE = 1024


@dataclass(frozen=True)
class Ranking:
    """One class's detections, best first. Those that found a difficult object are left out."""

    scores: Floats
    hits: Flags
    object_count: int

    def average_precision(self) -> float:
        """The area under the precision envelope (VOC 2012)."""
        precision = np.cumsum(self.hits) / np.arange(1, len(self.hits) + 1)
        envelope = np.maximum.accumulate(precision[::-1])[::-1]
        return float(envelope[self.hits].sum() / self.object_count)

    def f1(self, min_score: float) -> float:
        reported = self.hits[self.scores >= min_score]
        return 2 * int(reported.sum()) / (len(reported) + self.object_count)


def rank_by_class(images: Sequence[tuple[Detections, Objects]]) -> dict[int, Ranking]:
    """A ranking for each class that has an object which is not difficult."""
    clear = np.concatenate([objects.labels[~objects.difficult] for _, objects in images])
    rankings = {}
    for label, count in zip(*np.unique(clear, return_counts=True), strict=True):
        judged = [
            _judge(found[found.labels == label], objects[objects.labels == label])
            for found, objects in images
        ]
        scores, hits = (np.concatenate(parts) for parts in zip(*judged, strict=True))
        order = np.argsort(-scores, kind="stable")
        rankings[int(label)] = Ranking(scores[order], hits[order], int(count))
    return rankings


def best_threshold(rankings: Sequence[Ranking]) -> float:
    """The score with the best F1, averaged over classes by the square root of their size."""
    thresholds = np.arange(round(SCORE_FLOOR * 100), 100) / 100
    f1 = [sum(r.f1(t) * r.object_count**0.5 for r in rankings) for t in thresholds]
    return float(thresholds[np.argmax(f1)])


def _judge(found: Detections, objects: Objects) -> tuple[Floats, Flags]:
    """Scores of one image's detections, and whether each was first to find its nearest object."""
    found = found[np.argsort(-found.scores, kind="stable")]
    hits = np.zeros(len(found), bool)
    if not len(found) or not len(objects):
        return found.scores, hits
    nearest = np.empty(len(found), np.int64)
    for start in range(0, len(found), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        ious = iou_matrix(found.boxes[rows], objects.boxes)
        nearest[rows] = np.where(ious.max(axis=1) >= MIN_IOU, ious.argmax(axis=1), -1)
    matched, first = np.unique(nearest, return_index=True)
    hits[first[matched >= 0]] = True
    counted = (nearest < 0) | ~objects.difficult[nearest]
    return found.scores[counted], hits[counted]
