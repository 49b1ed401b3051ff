import numpy as np
import pytest

from skewbox.model.data.labelled import Objects
from skewbox.model.detections import Detections
from skewbox.model.scoring import best_threshold, rank_by_class
from support.geometry import iou, random_boxes


def in_a_row(*positions):
    return np.array([(100.0 * position, 0, 20, 10, 0) for position in positions])


def test_duplicates_count_against_and_difficult_objects_count_for_nothing():
    objects = Objects(in_a_row(0, 1, 2, 3), np.zeros(4, int), np.array([False, False, False, True]))
    # A hit, its duplicate, the difficult object twice, a miss, and a hit.
    found = Detections(in_a_row(0, 0, 3, 3, 9, 1), np.linspace(0.9, 0.4, 6), np.zeros(6, int))
    ranking = rank_by_class([(found, objects)])[0]
    assert ranking.hits.tolist() == [True, False, False, True]
    assert ranking.average_precision() == pytest.approx((1 + 2 / 4) / 3)


def test_a_class_that_is_never_found_scores_zero():
    objects = Objects(in_a_row(0), np.array([2]), np.array([False]))
    assert rank_by_class([(Detections.join([]), objects)])[2].average_precision() == 0


def test_best_threshold_separates_hits_from_misses():
    objects = Objects(in_a_row(0, 1), np.zeros(2, int), np.zeros(2, bool))
    found = Detections(in_a_row(0, 1, 5, 6), np.array([0.9, 0.6, 0.45, 0.2]), np.zeros(4, int))
    assert 0.45 < best_threshold([rank_by_class([(found, objects)])[0]]) <= 0.6


@pytest.mark.parametrize("seed", range(3))
def test_matches_the_voc_procedure_over_shapely(seed):
    rng = np.random.default_rng(seed)
    images = []
    for number in range(3):
        boxes = random_boxes(10 * seed + number, 15, 200, (10, 40))
        objects = Objects(boxes, rng.integers(0, 2, 15), rng.random(15) < 0.2)
        near = rng.integers(0, 15, 30)
        shaken = boxes[near] + rng.normal(0, [3, 3, 1, 1, 0.2], (30, 5))
        images.append((Detections(shaken, rng.random(30), objects.labels[near]), objects))

    for label, ranking in rank_by_class(images).items():
        ranked = sorted(
            (-score, number, tuple(box))
            for number, (found, _) in enumerate(images)
            for score, box, own in zip(found.scores, found.boxes, found.labels, strict=True)
            if own == label
        )
        taken, hits = set(), []
        for _, number, box in ranked:
            objects = images[number][1]
            candidates = np.flatnonzero(objects.labels == label)
            overlap, index = max((iou(box, objects.boxes[i]), i) for i in candidates)
            if overlap < 0.5:
                hits.append(False)
            elif not objects.difficult[index]:
                hits.append((number, index) not in taken)
                taken.add((number, index))
        total = sum(((o.labels == label) & ~o.difficult).sum() for _, o in images)
        precision = np.cumsum(hits) / np.arange(1, len(hits) + 1)
        expected = sum(precision[i:].max() for i, hit in enumerate(hits) if hit) / total
        assert 0 < expected < 1
        assert ranking.average_precision() == pytest.approx(expected)
