import functools
import tracemalloc
from fractions import Fraction

import numpy as np
import pytest

from harness.geometry import iou, random_boxes
from skewbox.model.data.samples import Objects
from skewbox.model.engine.metrics import best_threshold, rank_by_class
from skewbox.model.structures.detections import Detections

NOTHING = Objects(np.empty((0, 5)), np.empty(0, int), np.empty(0, bool))
cached_iou = functools.cache(iou)


def in_a_row(*positions):
    return np.array([(100.0 * position, 0, 20, 10, 0) for position in positions])


def test_duplicates_count_against_and_difficult_objects_count_for_nothing():
    objects = Objects(in_a_row(0, 1, 2, 3), np.zeros(4, int), np.array([False, False, False, True]))
    # A hit, its duplicate, the difficult object twice, a miss, and a hit.
    found = Detections(in_a_row(0, 0, 3, 3, 9, 1), np.linspace(0.9, 0.4, 6), np.zeros(6, int))
    ranking = rank_by_class([(found, objects)])[0]
    assert ranking.judge()[1].tolist() == [True, False, False, True]
    assert ranking.average_precision() == pytest.approx((1 + 2 / 4) / 3)
    assert ranking.eleven_point_precision() == pytest.approx((4 * 1 + 3 * 2 / 4) / 11)


def test_a_class_that_is_never_found_scores_zero():
    objects = Objects(in_a_row(0), np.array([2]), np.array([False]))
    assert rank_by_class([(Detections.join([]), objects)])[2].average_precision() == 0


def test_best_threshold_separates_hits_from_misses():
    objects = Objects(in_a_row(0, 1), np.zeros(2, int), np.zeros(2, bool))
    found = Detections(in_a_row(0, 1, 5, 6), np.array([0.9, 0.6, 0.45, 0.2]), np.zeros(4, int))
    assert 0.45 < best_threshold([rank_by_class([(found, objects)])[0]]) <= 0.6


def voc_curve(images, label, min_iou):
    """Exact recall and precision after each detection, straight from the definitions."""
    ranked = []
    for number, (found, objects) in enumerate(images):
        candidates = np.flatnonzero(objects.labels == label)
        for score, box in zip(
            *(v[found.labels == label] for v in (found.scores, found.boxes)), strict=True
        ):
            overlaps = [(cached_iou(tuple(box), tuple(objects.boxes[i])), i) for i in candidates]
            ranked.append((-score, number, *max(overlaps, default=(0, None))))
    total = sum(int(((o.labels == label) & ~o.difficult).sum()) for _, o in images)
    taken, reported, curve = set(), 0, []
    for _, number, overlap, index in sorted(ranked):
        if overlap >= min_iou:
            if images[number][1].difficult[index]:
                continue
            taken.add((number, index))
        reported += 1
        curve.append((Fraction(len(taken), total), Fraction(len(taken), reported)))
    return curve, total


def mean_best_precision(curve, recalls):
    return np.mean(
        [float(max((p for r, p in curve if r >= least), default=0)) for least in recalls]
    )


@pytest.mark.parametrize("seed", range(3))
def test_matches_the_voc_procedure_over_shapely(seed):
    rng = np.random.default_rng(seed)
    images = [(Detections(in_a_row(0), np.ones(1), np.zeros(1, int)), NOTHING)]
    for number in range(3):
        boxes = random_boxes(10 * seed + number, 15, 200, (10, 40))
        objects = Objects(boxes, rng.integers(0, 2, 15), rng.random(15) < 0.2)
        near = rng.integers(0, 15, 30)
        shaken = boxes[near] + rng.normal(0, [3, 3, 1, 1, 0.2], (30, 5)) * rng.random((30, 1)) * 2
        labels = np.where(rng.random(30) < 0.9, objects.labels[near], 1 - objects.labels[near])
        images.append((Detections(shaken, rng.random(30), labels), objects))

    for label, ranking in rank_by_class(images).items():
        areas = []
        for percent in range(50, 100, 5):
            curve, total = voc_curve(images, label, percent / 100)
            areas.append(mean_best_precision(curve, [Fraction(i + 1, total) for i in range(total)]))
        tenths = [Fraction(i, 10) for i in range(11)]
        eleven = mean_best_precision(voc_curve(images, label, 0.5)[0], tenths)
        assert 0 < np.mean(areas) < areas[0] < 1
        assert ranking.average_precision() == pytest.approx(areas[0])
        assert ranking.eleven_point_precision() == pytest.approx(eleven)
        assert ranking.precision_over_ious() == pytest.approx(np.mean(areas))


def test_a_scene_of_forty_thousand_objects_is_not_compared_pair_by_pair():
    boxes = np.array([(30.0 * x, 30.0 * y, 20, 8, x + y) for x in range(200) for y in range(200)])
    objects = Objects(boxes, np.zeros(len(boxes), int), np.zeros(len(boxes), bool))
    found = Detections(boxes[::2], np.ones(20_000), objects.labels[::2])
    rank_by_class([(found[:1], objects[np.arange(1)])])
    tracemalloc.start()
    ranking = rank_by_class([(found, objects)])[0]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert ranking.precision_over_ious() == 0.5
    assert peak < 50 << 20
