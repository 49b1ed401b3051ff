import numpy as np

from skewbox.model.config import PRESETS, Selection
from skewbox.model.store.card import BUNDLED_MODEL, read_card
from skewbox.model.structures.detections import select_detections, select_proposals

NANO = PRESETS["nano"].selection


def test_a_proposal_of_no_width_is_dropped():
    boxes = np.array([[(10, 10, 30, 0, 0), (50, 50, 30, 8, 0)]], dtype=np.float32)
    rois, _ = select_proposals(boxes, np.array([[0.9, 0.5]]), NANO)
    np.testing.assert_array_equal(rois, boxes[0, 1:])


def test_one_object_has_one_confident_label_and_a_ship_in_a_harbour_keeps_its_own():
    boxes = np.array([(50, 50, 30, 10, 0), (51, 50, 30, 10, 0), (50, 50, 200, 60, 0)])
    class_scores = np.array([(0.6, 0.4, 0), (0.45, 0.55, 0), (0, 0, 0.5)])
    found = select_detections(boxes, class_scores, np.ones(3), NANO)
    assert found.labels.tolist() == [0, 2, 1]
    assert found.scores[1] > read_card(BUNDLED_MODEL).min_score > found.scores[2]


def test_second_labels_keep_their_order_and_faint_ones_their_scores():
    chances = np.array([0.49, 0.3, 0.1, 0.01])
    boxes = np.array([(100 * i, 50, 30, 10, 0) for i in range(4)])
    selection = NANO.model_copy(update={"share_power": 1.0, "min_class_score": 0.0})
    found = select_detections(boxes, np.column_stack([1 - chances, chances]), np.ones(4), selection)
    second = found[found.labels == 1]
    assert second.boxes[:, 0].tolist() == [0, 100, 200, 300]
    assert second.scores[0] < NANO.second_label_ceiling
    assert 0.095 < second.scores[-1] < 0.1


def test_evening_out_shares_raises_a_doubtful_label_but_no_box_above_its_total():
    boxes = np.array([(100 * i, 50, 30, 10, 0) for i in range(3)])
    class_scores = np.array([(0.64, 0.0), (0.48, 0.16), (0.0, 0.0)])
    found = select_detections(boxes, class_scores, np.ones(3), Selection(share_power=0.5))
    assert found.labels.tolist() == [0, 0, 1]
    np.testing.assert_allclose(found.scores, [0.64, 0.64 * 0.75**0.5, 0.64 * 0.25**0.5])
