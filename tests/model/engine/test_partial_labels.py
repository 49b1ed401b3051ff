"""Training from sets that label only some classes, or only where their objects are."""

import numpy as np
import pytest
import shapely
import torch
from PIL import Image
from shapely import affinity

from harness.geometry import polygon, random_boxes
from harness.painted import paint
from skewbox.model.data.augmentation import Augmentation, Crop, CropSampler, Pane
from skewbox.model.data.samples import LabelledImage, Objects, TrainingSet
from skewbox.model.engine.assigners import BACKGROUND, RoiSampling, sample_rois
from skewbox.model.engine.losses import Objective
from skewbox.model.engine.parallel import load_batches
from skewbox.model.engine.recipe import RECIPES
from skewbox.model.errors import DataError
from skewbox.model.store.card import BUNDLED_MODEL, read_card
from skewbox.model.store.weights import load_detector
from skewbox.model.structures.iou import hull_iou
from skewbox.service.datasets.dota import read_label_file
from support.arrays import ArrayImage, UnreadableImage

CLASSES = read_card(BUNDLED_MODEL).classes
NOTHING = Objects(np.empty((0, 5)), np.empty(0, int), np.empty(0, bool))


def image_of(name, boxes=(), side=200, **fields):
    boxes = np.reshape(boxes, (-1, 5)).astype(float)
    objects = Objects(boxes, np.zeros(len(boxes), int), np.zeros(len(boxes), bool))
    return LabelledImage(name, ArrayImage(paint(side, side, boxes), side, side), objects, **fields)


def sampler(*sets, **augmentation):
    return CropSampler(sets, size=128, augmentation=Augmentation(**augmentation), seed=0)


def test_hull_iou_agrees_with_shapely():
    for a, b in zip(random_boxes(0, 50, 40), random_boxes(1, 50, 40), strict=True):
        first, second = (affinity.rotate(polygon(box), -b[4], (0, 0), True) for box in (a, b))
        hull = shapely.envelope(first)
        assert hull_iou(a, b) == pytest.approx(
            (hull & second).area / (hull | second).area, abs=1e-9
        )


def test_sets_are_drawn_by_their_weights_whatever_their_size():
    many = TrainingSet([image_of("many")] * 30, weight=1)
    crops = sampler(many, TrainingSet([image_of("few")], weight=3, unlabelled=(1,)), split_rate=0.5)
    panes = [pane for index in range(200) for pane in crops[index].panes]
    assert np.mean([pane.source == "few" for pane in panes]) == pytest.approx(0.75, abs=0.06)
    assert {(pane.source, pane.unlabelled) for pane in panes} == {("many", ()), ("few", (1,))}


def test_a_short_box_is_unlabelled_unless_it_is_part_of_a_labelled_object():
    ship = image_of("", [(30, 30, 50, 10, 0)]).objects
    panes = [Pane("", (0, 0, 64, 128), (1,), 20), Pane("", (64, 0, 128, 128), (), 0)]
    crop = Crop(np.zeros((128, 128, 3), np.uint8), ship, panes)
    boxes = np.array([(20, 30, 9, 5, 0), (20, 90, 9, 5, 0), (20, 90, 29, 5, 0), (90, 9, 9, 5, 0)])
    assert crop.unlabelled(boxes * 1.0, 2).tolist() == [[0, 1], [1, 1], [0, 1], [0, 0]]


def test_a_round_class_stays_upright_when_its_image_is_turned():
    tanks = [image_of("", [(100, 100, 30, 30, 0)])]
    for round_classes, is_upright in (((0,), True), ((), False)):
        crops = sampler(TrainingSet(tanks, round_classes=round_classes), rotation_rate=1)
        angles = np.concatenate([crops[index].objects.boxes[:, 4] for index in range(10)])
        assert np.allclose(np.sin(2 * angles), 0) == is_upright


def test_crops_are_aimed_at_false_alarms():
    alarm = np.array([(800.0, 300, 20, 20, 0)])
    pixels = ArrayImage(paint(1000, 1000, alarm), 1000, 1000)
    shares = []
    for alarms in (alarm[:0], alarm):
        crops = sampler(TrainingSet([LabelledImage("", pixels, NOTHING, alarms)]))
        shares.append(np.mean([crops[index].pixels.max() > 200 for index in range(100)]))
    assert shares == pytest.approx([0, 0.6], abs=0.12)


@pytest.mark.slow
def test_workers_load_the_same_batches_and_pass_on_a_plain_error():
    crops = sampler(TrainingSet([image_of("", [(90, 90, 40, 12, 1)])]), rotation_rate=1)
    alone, ahead = (
        [crop.pixels for batch in load_batches(crops, range(2, 5), 2, workers) for crop in batch]
        for workers in (0, 1)
    )
    np.testing.assert_array_equal(alone, [crops[index].pixels for index in range(4, 10)])
    np.testing.assert_array_equal(ahead, alone)
    damaged = sampler(TrainingSet([LabelledImage("", UnreadableImage(), NOTHING)]))
    with pytest.raises(DataError, match=r"^a\.png is damaged$"):
        next(load_batches(damaged, range(1), 1, workers=1))


@pytest.fixture(scope="module")
def marina(real_data):
    pixels = np.array(Image.open(real_data / "scenes" / "P0706.png"))[500:884, 500:884]
    ships = read_label_file(real_data / "scenes" / "P0706.txt").objects(CLASSES)
    ships.boxes[:, :2] -= 500
    return pixels, ships[((ships.boxes[:, :2] > 0) & (ships.boxes[:, :2] < 384)).all(axis=1)]


def losses_on(pixels, objects, unlabelled=()):
    detector, tiles = load_detector(BUNDLED_MODEL), torch.from_numpy(pixels[None])
    crop = Crop(pixels, objects, [Pane("", (0, 0, 384, 384), unlabelled, 0)])
    objective = Objective(detector=detector, recipe=RECIPES["nano"])
    with torch.no_grad():
        losses = objective(*detector(tiles), [crop], np.random.default_rng(0))
    return {name: float(loss) for name, loss in losses.items()}


def test_objects_of_an_unlabelled_class_are_not_taught_as_background(marina):
    others = tuple(i for i in range(len(CLASSES)) if CLASSES[i] != "plane")
    as_background, left_out = losses_on(marina[0], NOTHING), losses_on(marina[0], NOTHING, others)
    for stage in ("proposal_score", "class"):
        assert left_out[stage] < 0.1 * as_background[stage]


def test_an_upright_box_teaches_the_class_and_not_the_shape(marina):
    pixels, ships = marina
    left, top, right, bottom = shapely.bounds([polygon(box) for box in ships.boxes]).T
    hulls = np.column_stack([ships.boxes[:, :2], right - left, bottom - top, 0 * left])
    as_shapes, as_places = (
        losses_on(pixels, Objects(hulls, ships.labels, ships.difficult, np.array(is_upright)))
        for is_upright in (False, True)
    )
    assert as_places["box"] == as_places["proposal_box"] == 0 < as_shapes["box"]
    assert as_places["class"] < as_shapes["class"]


def test_a_thin_diagonal_proposal_is_a_positive_for_the_upright_box_round_it():
    ship, hull = np.array([(50, 50, 80, 10, np.pi / 4)]), np.array([(50.0, 50, 66, 66, 0)])
    rng, labels = np.random.default_rng(0), []
    for is_upright in (False, True):
        objects = Objects(hull, np.zeros(1, int), np.zeros(1, bool), np.array(is_upright))
        targets = sample_rois(ship, objects, RoiSampling(count=8), rng)
        labels += targets.labels[(targets.rois == ship).all(axis=1)].tolist()
    assert labels == [BACKGROUND, 0]
