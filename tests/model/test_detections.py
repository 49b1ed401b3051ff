import numpy as np

from skewbox.model.config import PRESETS
from skewbox.model.detections import select_detections, select_proposals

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
    assert found.scores[1] > 0.5 > found.scores[2]
