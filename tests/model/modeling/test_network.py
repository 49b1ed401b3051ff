import numpy as np
import pytest
import torch

from harness.geometry import iou, polygon, random_boxes
from skewbox.model.config import PRESETS
from skewbox.model.modeling.coders import PROPOSAL_CODERS, decode_refinement, encode_refinement
from skewbox.model.modeling.detector import Head, OrientedRcnn, Trunk
from skewbox.model.modeling.rpn import cell_anchors

BASELINE_PARAMETERS = 41_365_098
ANCHOR = torch.tensor([40.0, 60.0, 32.0, 24.0], dtype=torch.float64)


def parameter_count(preset):
    return sum(p.numel() for p in OrientedRcnn(config=PRESETS[preset], class_count=15).parameters())


@pytest.mark.parametrize("preset", ["orcnn-r50", "eupea-r50"])
def test_parameter_count_is_mmrotates(preset):
    assert parameter_count(preset) == BASELINE_PARAMETERS


def test_dual_domain_blocks_add_what_their_equations_need():
    c = 256
    sas = c * (9 + 25 + 49 + 81 + 121 + 5) + 2 * (c * c // 2 + c // 2) + 2 * 2 * 25 + 2
    fas = c * 2 * 16 * 9 + 2 * c * c // 4 + c // 4 + c
    ddfi = 2 * (2 * c + 3 * c * (c + 1) + (c + 1) * c // 2) + 5
    assert parameter_count("ad3i-r50") == BASELINE_PARAMETERS + 4 * (sas + fas + ddfi + c)


@pytest.mark.parametrize("preset", PRESETS)
@torch.no_grad()
def test_a_tile_does_not_depend_on_its_batch_mates(preset):
    torch.manual_seed(0)
    detector = OrientedRcnn(config=PRESETS[preset], class_count=3).eval()
    for name, parameter in detector.named_parameters():
        if name.endswith("gain"):
            parameter.fill_(1)
    tiles = torch.randint(0, 256, (2, 96, 160, 3), dtype=torch.uint8)
    tiles[0] //= 8
    shape, rois = (
        torch.tensor([96, 160]),
        torch.from_numpy(random_boxes(0, 8)).float().view(2, 4, 5),
    )
    together, alone = Trunk(detector)(tiles), Trunk(detector)(tiles[1:])
    for index in (0, 2):
        torch.testing.assert_close(together[index][1:], alone[index], rtol=1e-3, atol=1e-4)
    boxes, scores = Head(detector)(together[0], rois, shape)
    torch.testing.assert_close((boxes[1:], scores[1:]), Head(detector)(alone[0], rois[1:], shape))


def test_baseline_anchors_are_mmrotates():
    expected = [(0, 0, 45.2548, 22.6274), (0, 0, 32, 32), (0, 0, 22.6274, 45.2548)]
    np.testing.assert_allclose(cell_anchors(PRESETS["orcnn-r50"], 4), expected, atol=1e-4)


def awkward_boxes():
    boxes = random_boxes(0, 200)
    boxes[:6, 4] = [0, -np.pi / 2, 1e-9, -1e-9, np.pi / 4, -np.pi / 4]
    boxes[4:8, 3] = boxes[4:8, 2]
    return boxes


@pytest.mark.parametrize("coding", ["midpoint", "signed-midpoint"])
def test_midpoint_offsets_restore_every_box(coding):
    coder, boxes = PROPOSAL_CODERS[coding], awkward_boxes()
    deltas = coder.encode(ANCHOR, torch.from_numpy(boxes))
    assert deltas.shape[1] == coder.size
    for box, decoded in zip(boxes, coder.decode(ANCHOR, deltas).numpy(), strict=True):
        assert polygon(box).hausdorff_distance(polygon(decoded)) < 1e-4
        assert decoded[2] >= decoded[3]
        assert -np.pi / 2 <= decoded[4] < np.pi / 2


def test_midpoint_offsets_locate_the_top_and_right_vertices():
    for box in random_boxes(1, 50):
        vertices = np.array(polygon(box).exterior.coords) - box[:2]
        width, height = np.ptp(vertices, axis=0)
        alpha, beta = vertices[vertices[:, 1].argmin(), 0], vertices[vertices[:, 0].argmax(), 1]
        deltas = PROPOSAL_CODERS["midpoint"].encode(ANCHOR, torch.from_numpy(box))
        expected = [
            np.log(width / 32),
            np.log(height / 24),
            alpha / width / 0.5,
            beta / height / 0.5,
        ]
        np.testing.assert_allclose(deltas[2:], expected, atol=1e-9)


def test_upright_proposals_are_hulls():
    coder, boxes = PROPOSAL_CODERS["upright"], awkward_boxes()
    decoded = coder.decode(ANCHOR, coder.encode(ANCHOR, torch.from_numpy(boxes))).numpy()
    for box, hull in zip(boxes, decoded, strict=True):
        assert polygon(box).envelope.hausdorff_distance(polygon(hull)) < 1e-9


@pytest.mark.parametrize(("coding", "survives"), [("midpoint", False), ("signed-midpoint", True)])
def test_only_signed_offsets_survive_doubt_about_which_way_a_box_leans(coding, survives):
    coder = PROPOSAL_CODERS[coding]
    leaning = torch.tensor([[50, 50, 40, 10, 0.02], [50, 50, 40, 10, -0.02]], dtype=torch.float64)
    between = coder.decode(ANCHOR, coder.encode(ANCHOR, leaning).mean(0))
    assert (iou(between.numpy(), (50, 50, 40, 10, 0)) > 0.8) == survives


def test_refinement_restores_every_box_by_the_least_turn():
    rois, boxes = torch.from_numpy(random_boxes(1, 200)), awkward_boxes()
    deltas = encode_refinement(rois, torch.from_numpy(boxes))
    assert (deltas[:, 4].abs() * 0.1 <= np.pi / 4 + 1e-9).all()
    for box, decoded in zip(boxes, decode_refinement(rois, deltas).numpy(), strict=True):
        assert polygon(box).hausdorff_distance(polygon(decoded)) < 1e-9
