import numpy as np
import pytest
import shapely

from harness.geometry import iou, polygon, random_boxes
from skewbox.model.structures.boxes import bounds, canonical, corners, enclosing_boxes
from skewbox.model.structures.iou import iou_matrix, paired_iou
from skewbox.model.structures.nms import rotated_nms


@pytest.mark.parametrize("seed", range(3))
def test_iou_matches_shapely(seed):
    first, second = random_boxes(seed, 50), random_boxes(seed + 100, 40)
    expected = [[iou(a, b) for b in second] for a in first]
    assert np.count_nonzero(expected) > 300
    np.testing.assert_allclose(iou_matrix(first, second), expected, atol=1e-9)


def test_iou_of_boxes_that_share_edges_and_corners():
    rng = np.random.default_rng(0)
    sides = 2 * rng.integers(1, 4, (60, 2))
    boxes = np.column_stack([rng.integers(0, 6, (60, 2)), sides, np.zeros(60)])
    expected = [[iou(a, b) for b in boxes] for a in boxes]
    # The same rectangles, described a quarter turn on, with all its rounding.
    turned = boxes[:, [0, 1, 3, 2, 4]] + [0, 0, 0, 0, np.pi / 2]
    np.testing.assert_allclose(iou_matrix(boxes, turned), expected, atol=1e-9)


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ((0, 0, 180.6422271729, 136.3633728027, 0.9559648633),) * 2 + (1,),
        (
            (296.6620178, 458.7388306, 23.5157299, 47.6770020, np.radians(0.0879517)),
            (296.66201, 458.73882, 23.51573, 47.67702, np.radians(0.087951)),
            1,
        ),
        (
            (135.07, 406.72, 7.9445e-7, 1971.1, 1.7708),
            (151.008, 436.2173, 302.0159, 313.7347, 3.1184),
            0,
        ),
        ((5, 5, 0, 0, 0), (5, 5, 0, 0, 0), 0),
    ],
    ids=["identical", "nearly identical", "sliver", "no area"],
)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_iou_of_degenerate_pairs(first, second, expected, dtype):
    pair = np.array([first, second], dtype)
    for value in (*paired_iou(pair, pair[::-1]), iou_matrix(pair, pair)[0, 1]):
        assert 0 <= value <= 1
        assert value == pytest.approx(expected, abs=1e-5)


def test_canonical_form_swaps_sides_and_wraps_the_angle():
    box = canonical([50, 50, 15, 45, np.radians(245)])[0]
    np.testing.assert_allclose(box, [50, 50, 45, 15, np.radians(-25)])


def test_canonical_form_keeps_every_rectangle():
    boxes = np.random.default_rng(0).uniform([0, 0, 1, 1, -10], [99, 99, 50, 50, 10], (200, 5))
    boxes[:9, 4] = np.arange(-4, 5) * np.pi / 2
    boxes[9, 2:] = 9, 3, np.nextafter(-np.pi / 2, -2)
    result = canonical(boxes)
    assert (result[:, 2] >= result[:, 3]).all()
    assert ((-np.pi / 2 <= result[:, 4]) & (result[:, 4] < np.pi / 2)).all()
    for box, outline, extent in zip(boxes, corners(result), bounds(result), strict=True):
        assert polygon(box).hausdorff_distance(shapely.Polygon(outline)) < 1e-9
        np.testing.assert_allclose(extent, polygon(box).bounds, atol=1e-9)


def test_enclosing_box_is_the_smallest_for_points_in_any_order():
    quadrilaterals = np.random.default_rng(0).uniform(0, 100, (200, 4, 2))
    for points, box in zip(quadrilaterals, enclosing_boxes(quadrilaterals), strict=True):
        smallest = shapely.oriented_envelope(shapely.MultiPoint(points))
        assert box[2] * box[3] == pytest.approx(smallest.area)
        assert polygon(box).buffer(1e-6).contains(shapely.MultiPoint(points))


@pytest.mark.parametrize(("seed", "max_iou"), [(0, 0.1), (1, 0.3), (2, 0.6)])
def test_nms_matches_the_plain_greedy_rule(seed, max_iou):
    rng = np.random.default_rng(seed)
    boxes = np.vstack([random_boxes(seed, 140, 150, (15, 40)), random_boxes(9, 10, 150, (90, 300))])
    scores, groups = rng.random(150), rng.integers(0, 2, 150)
    kept = []
    for i in np.argsort(-scores):
        if all(groups[i] != groups[j] or iou(boxes[i], boxes[j]) <= max_iou for j in kept):
            kept.append(i)
    assert len(kept) < 150
    assert rotated_nms(boxes, scores, groups, max_iou=max_iou).tolist() == kept


def test_nms_keeps_crossing_boxes_whose_upright_hulls_coincide():
    boxes = [(0, 0, 100, 10, np.pi / 4), (0, 0, 100, 10, -np.pi / 4)]
    assert len(rotated_nms(boxes, np.array([0.9, 0.8]), np.zeros(2, int), max_iou=0.1)) == 2


def test_nms_drops_a_covered_box_only_where_asked():
    boxes = [(0, 0, 100, 20, 0), (-40, 0, 10, 10, 0), (40, 0, 10, 10, 0)]
    scores, cover = np.array([0.9, 0.8, 0.7]), np.array([1, 0.6, 1])
    kept = rotated_nms(boxes, scores, np.zeros(3, int), max_iou=0.2, max_cover=cover)
    assert kept.tolist() == [0, 2]
