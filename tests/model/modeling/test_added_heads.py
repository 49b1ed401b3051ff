"""Classes that are added to a model get heads of their own, and leave its others as they were."""

import numpy as np
import pytest
import torch
from PIL import Image

from harness.geometry import matched_share
from skewbox.export.runtimes.pytorch import TorchRuntime
from skewbox.model.modeling.detector import OrientedRcnn
from skewbox.model.store.card import BUNDLED_MODEL, read_card, write_card
from skewbox.model.store.weights import copy_weights, load_detector, save_weights

CARD = read_card(BUNDLED_MODEL)
SHIP = CARD.classes.index("ship")


@pytest.fixture(scope="module")
def marina(real_data):
    return np.array(Image.open(real_data / "scenes" / "P0706.png"))[None, 500:884, 500:884]


def with_added(folder, labels, names=()):
    heads = {"added_heads": (labels,), "first_head_classes": len(CARD.classes)}
    config, classes = CARD.network.model_copy(update=heads), (*CARD.classes, *names)
    detector = OrientedRcnn(config=config, class_count=len(classes))
    copy_weights(load_detector(BUNDLED_MODEL), CARD.classes, detector, classes)
    write_card(CARD.model_copy(update={"detector": config, "classes": classes}), folder)
    return detector


def found_by(folder, tiles):
    return TorchRuntime(folder, "fp32").detect(tiles)[0].detections


def test_new_heads_that_report_everything_change_no_box_of_the_others(tmp_path, marina):
    detector = with_added(tmp_path, (15,), ["kayak"])
    with torch.no_grad():
        detector.added[0].box_head.classify.bias[0] = 30
        for predictor in detector.added[0].proposal_head.predictors:
            predictor.output.bias[:: predictor.values] += 2
    save_weights(detector, tmp_path)
    before, after = found_by(BUNDLED_MODEL, marina), found_by(tmp_path, marina)
    after, kayaks = after[after.labels < 15], after[after.labels == 15]
    assert min(len(before), len(kayaks)) > 100
    np.testing.assert_allclose(after.scores, before.scores, atol=1e-5)
    assert matched_share(before.boxes, after.boxes, 0.999) == 1


def test_a_class_belongs_to_the_last_head_that_has_it(tmp_path, marina):
    detector = with_added(tmp_path, (SHIP,))
    save_weights(detector, tmp_path)
    before, copied = found_by(BUNDLED_MODEL, marina), found_by(tmp_path, marina)
    sure = before[(before.labels == SHIP) & (before.scores > 0.6)]
    assert matched_share(sure.boxes, copied[copied.labels == SHIP].boxes, 0.9) > 0.95
    with torch.no_grad():
        detector.added[0].box_head.classify.bias[0] = -30
    save_weights(detector, tmp_path)
    assert SHIP not in found_by(tmp_path, marina).labels
