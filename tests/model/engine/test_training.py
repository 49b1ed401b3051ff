import copy
import io

import numpy as np
import pytest
import torch

from harness.geometry import iou, matched_share, random_boxes
from harness.models import random_model
from harness.painted import PaintRuntime, paint
from skewbox.export.onnx.export import export_onnx
from skewbox.model.config import PRESETS
from skewbox.model.data.augmentation import Augmentation, CropSampler
from skewbox.model.data.samples import LabelledImage, Objects, TrainingSet
from skewbox.model.engine.assigners import (
    BACKGROUND,
    IGNORED,
    RoiSampling,
    match_by_alignment,
    match_by_hull,
    sample_rois,
)
from skewbox.model.engine.cpu_layers import fuse_batch_norms, speed_up_depthwise_gradients
from skewbox.model.engine.losses import gaussian_distance
from skewbox.model.engine.recipe import RECIPES, ScheduleOptions, plan
from skewbox.model.engine.trainer import Trainer
from skewbox.model.errors import TrainingError
from skewbox.model.modeling.detector import OrientedRcnn, Trunk
from skewbox.model.store.card import BUNDLED_MODEL, read_card, write_card
from skewbox.model.store.weights import copy_weights, load_detector, save_weights
from support.arrays import ArrayImage
from support.exported import assert_onnx_matches_torch

pytestmark = pytest.mark.slow


def objects_of(boxes, difficult=False):
    boxes = np.reshape(boxes, (-1, 5)).astype(float)
    return Objects(boxes, np.zeros(len(boxes), int), np.broadcast_to(difficult, len(boxes)))


def painted_image(with_ships=True):
    ships = [
        (x, y, 44, 16, x + y) for x in (35, 100, 165, 230) for y in (35, 100, 165)
    ] * with_ships
    return LabelledImage(
        "harbour.png", ArrayImage(paint(270, 200, ships), 270, 200), objects_of(ships)
    )


def trainer_for(preset, image, config=None, mixed_precision="auto", **recipe):
    torch.manual_seed(0)
    config = PRESETS[preset].model_copy(update={"training_size": 128} | (config or {}))
    rois = RECIPES[preset].rois.model_copy(update={"count": 32})
    small = {"batch_size": 2, "warmup_steps": 5, "proposals_per_level": 100, "rois": rois}
    recipe = RECIPES[preset].model_copy(update=small | recipe)
    crops = CropSampler([TrainingSet([image])], size=128, augmentation=recipe.augmentation, seed=0)
    return Trainer(
        detector=OrientedRcnn(config=config, class_count=1),
        crops=crops,
        recipe=recipe,
        steps=150,
        mixed_precision=mixed_precision,
    )


def test_boxes_stay_on_their_objects_under_every_augmentation():
    augmentation = Augmentation(
        scales=(0.7, 1.5), rotation_rate=0.5, split_rate=0.3, focus_rate=0.5
    )
    crops = CropSampler(
        [TrainingSet([painted_image()])], size=256, augmentation=augmentation, seed=0
    )
    offsets, count = [], 0
    for index in range(20):
        crop = crops[index]
        seen = PaintRuntime().detect(crop.pixels[None])[0].detections.boxes
        for box in crop.objects.boxes[~crop.objects.difficult]:
            nearest = seen[np.linalg.norm(seen[:, :2] - box[:2], axis=1).argmin()]
            count += 1
            if iou(box, nearest) > 0.85:
                offsets.append(nearest[:2] - box[:2])
    # The rest are cut by an edge, or touch a neighbour in the next pane.
    assert len(offsets) > 0.75 * count > 100
    assert np.abs(np.mean(offsets, axis=0)).max() < 0.1


def test_hull_matching_follows_faster_rcnn():
    anchors = np.array([(x, 50, 40, 20) for x in (50, 54, 64, 80, 150, 195)], dtype=float)
    objects = objects_of([(50, 50, 40, 20, 0), (150, 50, 40, 20, 0)], [False, True])
    expected = [0, 0, IGNORED, BACKGROUND, IGNORED, IGNORED]
    assert match_by_hull(anchors, objects, 200).tolist() == expected


def test_alignment_finds_anchors_for_objects_of_every_size_and_shape():
    cells = [(x, y, s) for s in (4, 16, 32) for y in range(0, 256, s) for x in range(0, 256, s)]
    centres, spacings = np.array(cells, float)[:, :2].copy(), np.array(cells, float)[:, 2].copy()
    proposals = np.column_stack([centres, 3 * spacings, 3 * spacings, 0 * spacings])
    by_row, scores = np.argsort(centres[:, 1]), np.full(len(cells), 0.01)
    for box in np.vstack([random_boxes(0, 100, 240, (3, 12)), random_boxes(1, 100, 240, (3, 250))]):
        for difficult in (False, True):
            flags = np.array([difficult])
            matches, _ = match_by_alignment(
                centres, by_row, spacings, proposals, scores, box[None], flags, np.array([False])
            )
            marked = centres[matches != BACKGROUND]
            assert set(matches) == {BACKGROUND, IGNORED if difficult else 0}
            assert np.linalg.norm(marked - box[:2], axis=1).max() <= max(box[2] / 2, 48)


def test_sampled_rois_carry_the_objects_that_they_overlap():
    truth = random_boxes(0, 20, 400, (20, 40))
    objects = objects_of(truth, np.arange(20) < 5)
    proposals = np.vstack([truth + 1e-3, random_boxes(1, 100, 400)])
    targets = sample_rois(proposals, objects, RoiSampling(count=64), np.random.default_rng(0))
    assert np.count_nonzero(targets.labels == 0) == 16
    for roi, box, label in zip(targets.rois, targets.boxes, targets.labels, strict=True):
        if label == BACKGROUND:
            assert max(iou(roi, other) for other in truth) < 0.5
        else:
            assert iou(roi, box) >= 0.5
            assert matched_share([box], truth[5:], 0.999) == 1


def test_gaussian_distance_is_the_hellinger_distance():
    def density(box, points):
        local = (points - complex(*box[:2])) * np.exp(-1j * box[4])
        values = np.exp(-6 * ((local.real / box[2]) ** 2 + (local.imag / box[3]) ** 2))
        return values / values.sum()

    first, second = random_boxes(0, 5, 20, (10, 40)), random_boxes(1, 5, 20, (10, 40))
    axis = np.arange(-80, 100, 0.5)
    points = axis + 1j * axis[:, None]
    shared = [
        np.sqrt(density(a, points) * density(b, points)).sum()
        for a, b in zip(first, second, strict=True)
    ]
    distances = gaussian_distance(torch.from_numpy(first), torch.from_numpy(second))
    np.testing.assert_allclose(distances, np.sqrt(1 - np.array(shared)), atol=1e-3)


@pytest.mark.parametrize(("size", "stride"), [(5, 1), (5, 2), (3, 2)])
def test_fast_depthwise_gradients_match_torch(size, stride):
    torch.manual_seed(0)
    plain = torch.nn.Conv2d(6, 6, size, stride, size // 2, groups=6, bias=False)
    fast = copy.deepcopy(plain)
    speed_up_depthwise_gradients(fast)
    assert type(fast) is not type(plain)
    x = torch.randn(2, 6, 9, 12, requires_grad=True)
    gradients = (
        torch.autograd.grad(conv(x).sin().sum(), (x, conv.weight)) for conv in (fast, plain)
    )
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("shape", [(4, 32, 12, 12), (3, 7, 5, 9), (2, 600, 4, 4)])
@pytest.mark.parametrize("activation", [torch.nn.ReLU6, torch.nn.Identity, torch.nn.ReLU])
def test_fused_batch_norm_matches_torch_in_float64(activation, shape, training):
    torch.manual_seed(0)
    plain = torch.nn.Sequential(torch.nn.BatchNorm2d(shape[1]), activation()).train(training)
    plain[0].weight.data.uniform_(0.5, 4)
    plain[0].bias.data.uniform_(-1, 2)
    fused = copy.deepcopy(plain)
    fuse_batch_norms(fused)
    x, pull = (2 * torch.randn(2, *shape) + 1).bfloat16()

    def outputs(model, x):
        y, norm = model(x.requires_grad_()), model[0]
        gradients = torch.autograd.grad(y, (x, norm.weight, norm.bias), pull.to(y.dtype))
        return [t.double() for t in (y, *gradients, norm.running_mean, norm.running_var)]

    expected = outputs(plain.double(), x.double())
    torch.testing.assert_close(outputs(fused, x), expected, rtol=0.005, atol=0.002)
    assert fused.state_dict().keys() == plain.state_dict().keys()


@pytest.mark.parametrize(
    ("preset", "config", "recipe"),
    [
        ("nano", {}, {"augmentation": Augmentation(rotation_rate=0.5)}),
        (
            "orcnn-r50",
            {"backbone": "resnet18", "channels": 32, "head_width": 64},
            {"frozen_backbone_norms": False, "frozen_stages": 0, "learning_rate": 0.02},
        ),
    ],
)
def test_each_recipe_learns_from_scratch(preset, config, recipe):
    image = painted_image()
    trainer = trainer_for(preset, image, config, **recipe)
    for _ in range(trainer.steps):
        trainer.advance()
    with torch.no_grad():
        tile = torch.from_numpy(image.image.pixels[None, :192, :256])
        _, proposals, scores = Trunk(trainer.averaged)(tile)
    best = proposals.view(-1, 5)[scores.view(-1).topk(100).indices].numpy()
    assert matched_share(image.objects.boxes, best, 0.5) > 0.8


@pytest.mark.parametrize("with_ships", [True, False])
@pytest.mark.parametrize(
    ("preset", "coding"),
    [("nano", "signed-midpoint"), ("ad3i-r50", "upright"), ("eupea-r50", "midpoint")],
)
def test_a_step_moves_both_stages_and_spares_the_stem(preset, coding, with_ships):
    trainer = trainer_for(
        preset, painted_image(with_ships), {"proposal_coding": coding, "head_width": 64}
    )
    before = copy.deepcopy(trainer.detector.state_dict())
    assert np.isfinite(trainer.advance())
    after = trainer.detector.state_dict()
    moved = {name for name in before if not torch.equal(before[name], after[name])}
    assert {"box_head.classify.bias", "proposal_head.predictors.0.output.bias"} <= moved
    assert not any(name.startswith("backbone.stem") for name in moved)


@pytest.mark.parametrize("precision", ["auto", "fp16"])
def test_a_restored_trainer_continues_exactly(precision):
    straight, resumed = (trainer_for("nano", painted_image(), None, precision) for _ in range(2))
    for _ in range(3):
        straight.advance()
    saved = io.BytesIO()
    torch.save(straight.state(), saved)
    resumed.restore(torch.load(io.BytesIO(saved.getvalue()), weights_only=True))
    assert [straight.advance() for _ in range(3)] == [resumed.advance() for _ in range(3)]
    torch.testing.assert_close(
        straight.state()["averaged"], resumed.state()["averaged"], rtol=0, atol=0
    )


def test_float16_skips_a_step_that_overflows_and_otherwise_follows_float32():
    full, half = (trainer_for("nano", painted_image(), None, kind) for kind in ("off", "fp16"))
    start = copy.deepcopy(half.state())
    half.restore(start | {"scaler": start["scaler"] | {"scale": 2.0**40}})
    assert half.advance() == pytest.approx(full.advance(), rel=0.05)
    assert half.state()["scaler"]["scale"] == 2.0**39
    name = "box_head.second.weight"
    assert torch.equal(half.state()["detector"][name], start["detector"][name])
    half.restore(start)
    half.advance()
    assert not torch.equal(half.state()["detector"][name], start["detector"][name])


@pytest.mark.parametrize(
    ("preset", "choices", "crops", "fine_tuning", "processes", "expected"),
    [
        # DIOR-R gets the published schedule, with or without starting weights.
        ("ad3i-r50", {}, 11_725, True, 1, (70_350, 2, 0.005, 500)),
        ("ad3i-r50", {}, 11_725, False, 8, (17_588, 8, 0.02, 500)),
        ("eupea-r50", {}, 12, False, 1, (1000, 2, 0.005, 100)),
        ("nano", {}, 6000, False, 1, (15_000, 16, 0.002, 100)),
        ("nano", {}, 75, True, 1, (400, 16, 0.001, 40)),
        ("nano", {}, 4000, True, 4, (1414, 32, 0.001, 100)),
        ("nano", {"epochs": 2, "batch_size": 4}, 40, False, 2, (20, 4, 0.002, 2)),
        ("nano", {"steps": 7, "learning_rate": 0.1}, 40, True, 1, (7, 16, 0.1, 1)),
    ],
)
def test_a_recipe_is_fitted_to_the_data(preset, choices, crops, fine_tuning, processes, expected):
    sizes = {"crops_an_epoch": crops, "fine_tuning": fine_tuning, "processes": processes}
    recipe = RECIPES[preset]
    if preset == "nano":
        recipe = recipe.model_copy(
            update={"epochs": 40, "learning_rate": 0.002, "warmup_steps": 100}
        )
    recipe, steps = plan(recipe, ScheduleOptions(**choices), **sizes)
    assert (steps, recipe.batch_size, recipe.learning_rate, recipe.warmup_steps) == expected


@pytest.mark.parametrize(
    ("preset", "switches"),
    [
        ("orcnn-r50", {"proposal_coding": "upright"}),
        ("eupea-r50", {"eupea": "distance", "dual_domain": "fas"}),
        ("ad3i-r50", {"eupea": "correlation", "dual_domain": "sas"}),
    ],
)
def test_each_ablation_trains_exports_and_matches_itself(preset, switches, tmp_path):
    """Both full blocks are exported in test_onnx.py, and the last variant by torchrun's test."""
    narrow = {"backbone": "resnet18", "channels": 16, "head_width": 32, "training_size": 128}
    random_model(tmp_path, preset, **narrow, **switches)
    trainer = trainer_for(preset, painted_image(), narrow | switches, learning_rate=1e-3)
    detector = load_detector(tmp_path)
    copy_weights(detector, ["ship"] * 15, trainer.detector, ["ship"])
    before = copy.deepcopy(trainer.detector.pyramid.state_dict())
    assert np.isfinite(trainer.advance())
    after = trainer.averaged.pyramid.state_dict()
    still = {n for n in before if "weight" in n and torch.equal(before[n], after[n])}
    # No anchor or RoI of the coarsest level fits so small a crop.
    assert still <= {"outputs.3.0.weight"}
    save_weights(trainer.averaged, tmp_path)
    write_card(read_card(tmp_path).model_copy(update={"classes": ("ship",)}), tmp_path)
    export_onnx(trainer.averaged, tmp_path)
    assert_onnx_matches_torch(tmp_path)


@pytest.mark.parametrize("weight", ["pyramid.laterals.0.0.weight", "box_head.second.weight"])
def test_a_loss_that_is_not_finite_stops_the_run_and_names_the_images(weight):
    trainer = trainer_for("nano", painted_image())
    trainer.detector.get_parameter(weight).data.fill_(torch.nan)
    with pytest.raises(TrainingError, match=r"step 1, on harbour\.png"):
        trainer.advance()


def test_fine_tuning_keeps_known_classes_by_name():
    source, classes = load_detector(BUNDLED_MODEL), read_card(BUNDLED_MODEL).classes
    target = OrientedRcnn(config=source.config, class_count=2)
    copy_weights(source, classes, target, ["kayak", "ship"])
    kept = source.box_head.classify.weight[[classes.index("ship"), -1]]
    assert torch.equal(target.box_head.classify.weight[1:], kept)
    assert torch.equal(target.box_head.first.weight, source.box_head.first.weight)


def test_residual_blocks_can_be_added_to_a_trained_network_without_changing_it():
    source, classes = load_detector(BUNDLED_MODEL), read_card(BUNDLED_MODEL).classes
    deeper = source.config.model_copy(update={"residual_blocks": (2, 2, 3)})
    target = OrientedRcnn(config=deeper, class_count=len(classes))
    copy_weights(source, classes, target, classes)
    tiles = torch.from_numpy(np.random.default_rng(0).integers(256, size=(1, 64, 96, 3))).byte()
    assert len(target.state_dict()) > len(source.state_dict())
    assert torch.equal(target.eval()(tiles)[0], source(tiles)[0])
