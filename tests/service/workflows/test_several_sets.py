"""What a data set says of itself, and what training makes of several."""

import json

import numpy as np
import pytest
import torch

from harness.geometry import polygon
from harness.painted import PaintRuntime
from harness.processes import skewbox
from skewbox.model.data.options import SetOptions
from skewbox.model.errors import DataError, TrainingError
from skewbox.model.store.card import BUNDLED_MODEL, Accuracy, read_card
from skewbox.model.store.weights import load_detector
from skewbox.service.datasets.images import PixelStore, training_sets
from skewbox.service.workflows.cards import ModelOptions, new_card
from skewbox.service.workflows.evaluate import predict, score, with_evaluation
from skewbox.service.workflows.train import read_stages
from support.labelled import dota_lines, picture, read, write

SHIPS = [(x, y, 40, 12, x + y) for x in (35, 95) for y in (35, 95)]


def dota_set(folder, name="ship", boxes=SHIPS, header="", options=None, count=1, labels=None):
    for number in range(count):
        picture(folder / "images" / f"{number}.png", 128, 128, boxes)
        lines = dota_lines(boxes if labels is None else labels, name)
        write(folder / "labelTxt" / f"{number}.txt", header + lines)
    if options is not None:
        write(folder / "skewbox.yaml", options)
    return folder


def sets_of(splits, tmp_path, **choices):
    card = new_card("m", splits, ModelOptions(**choices))
    inherited = read_card(choices["init"]).classes if choices else ()
    store = PixelStore(tmp_path / ".store")
    return card, training_sets(splits, card, store, inherited)


def test_a_set_labels_the_classes_that_it_names_or_states_and_an_empty_one_labels_all(tmp_path):
    folders = [
        dota_set(tmp_path / "ships"),
        dota_set(tmp_path / "planes", "plane", options="classes: [Plane, ship]\nweight: 2"),
        dota_set(tmp_path / "desert", boxes=[]),
        dota_set(tmp_path / "towns", boxes=[], options="classes: [plane]"),
    ]
    card, sets = sets_of([read(folder) for folder in folders], tmp_path)
    assert card.classes == ("plane", "ship")
    assert [(own.unlabelled, own.weight) for own in sets] == [
        ((0,), 1),
        ((), 2),
        ((), 1),
        ((1,), 1),
    ]


def test_upright_boxes_teach_shape_only_where_nothing_else_can(tmp_path):
    upright = read(dota_set(tmp_path / "upright", options="boxes: upright"))
    oriented = read(dota_set(tmp_path / "oriented"))
    flags = [
        sets_of(splits, tmp_path, **choices)[1][0].images[0].objects.upright.tolist()
        for splits, choices in [
            ([upright], {}),
            ([upright, oriented], {}),
            ([upright], {"init": BUNDLED_MODEL}),
        ]
    ]
    assert flags == [[False] * 4, [True] * 4, [True] * 4]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("weight: 0", "weight"),
        ("clases: [ship]", "clases is not a known"),
        ("scales: [2, 1]", "smaller number first"),
        ("boxes: [", "not valid YAML"),
    ],
)
def test_a_mistake_in_a_sets_options_is_named(tmp_path, options, cause):
    with pytest.raises(DataError, match=rf"skewbox\.yaml.*{cause}"):
        read(dota_set(tmp_path, options=options))


@pytest.mark.parametrize(
    ("header", "gsd"),
    [("gsd:0.25\n", 0.25), ("GSD: 2\r\n", 2), ("gsd:null\n", None), ("gsd:0\n", None), ("", None)],
)
def test_a_gsd_line_gives_the_resolution_and_so_the_class_sizes(tmp_path, header, gsd):
    card = new_card("m", [read(dota_set(tmp_path, header=header))], ModelOptions())
    assert card.gsd_range_m == (gsd and (gsd, gsd))
    assert card.class_lengths_m == ({"ship": 40 * gsd} if gsd else {})
    for size in card.class_sizes.values():
        assert size.length_range_m == (5 * gsd, 320 * gsd)
        # Training seldom shows it much coarser than it is.
        assert gsd < size.reduce_to_m < 2 * gsd


def test_a_gsd_line_that_is_no_number_is_refused(tmp_path):
    with pytest.raises(DataError, match=r"0\.txt:1: expected metres a pixel"):
        read(dota_set(tmp_path, header="gsd:0,5\n"))


def test_a_class_of_known_length_stands_in_for_a_missing_resolution(tmp_path):
    split = read(dota_set(tmp_path, options="reference_lengths_m: {ship: 10}"))
    assert new_card("m", [split], ModelOptions()).class_lengths_m == {"ship": 10}


def test_a_starting_model_keeps_its_classes_thresholds_and_sizes_unless_told_not_to(tmp_path):
    trees, bundled = (
        [read(dota_set(tmp_path, "tree", header="gsd:0.1\n"))],
        read_card(BUNDLED_MODEL),
    )
    card = new_card("m", trees, ModelOptions(init=BUNDLED_MODEL))
    assert card.classes == (*bundled.classes, "tree")
    assert card.min_scores[:-1] == bundled.min_scores
    assert card.class_sizes.items() > bundled.class_sizes.items()
    assert card.gsd_range_m == (0.1, bundled.gsd_range_m[1])
    alone = new_card("m", trees, ModelOptions(init=BUNDLED_MODEL, only_data_classes=True))
    assert (alone.classes, alone.gsd_range_m) == (("tree",), (0.1, 0.1))


def test_classes_cannot_be_kept_in_another_network(tmp_path):
    choices = ModelOptions(init=BUNDLED_MODEL, changes={"eupea": "none"})
    with pytest.raises(TrainingError, match="--only-data-classes"):
        new_card("m", [read(dota_set(tmp_path, "tree"))], choices)


def evaluation_of(split, runtime):
    return score(runtime, split, predict(runtime, split, lambda done, total: None))


def test_scoring_follows_a_sets_rules_on_upright_boxes_and_short_objects(tmp_path):
    bounds = np.array([polygon(box).bounds for box in SHIPS])
    hulls = [(*(box[:2] + box[2:]) / 2, *box[2:] - box[:2], 0) for box in bounds]
    boats = [(20 + 22 * i, 65, 12, 6, 0) for i in range(5)]
    scores = [
        evaluation_of(
            read(dota_set(tmp_path, boxes=SHIPS + boats, labels=hulls, options=options)),
            PaintRuntime(),
        ).scores.map50
        for options in ("", "boxes: upright", "boxes: upright\nmin_length_px: 20")
    ]
    assert scores[0] < scores[1] < scores[2] == 100


def test_validating_one_class_leaves_the_thresholds_of_the_others(tmp_path):
    runtime = PaintRuntime()
    runtime.card = runtime.card.model_copy(update={"classes": ("ship", "a", "b"), "min_score": 0.9})
    few, many = (
        with_evaluation(runtime.card, evaluation_of(read(dota_set(tmp_path, count=n)), runtime))
        for n in (1, 30)
    )
    assert few.min_scores[1:] == many.min_scores[1:] == [0.9, 0.9]
    assert many.min_scores[0] < 0.5 < 0.75 < few.min_scores[0] < 0.9


def test_a_rare_class_barely_moves_the_measure_that_chooses_a_precision():
    fields = {"data": "", "images": 1, "backend": "", "precision": "", "common_map50": None}
    accuracy = Accuracy(map50=50, ap50={"car": 80, "ship": 60, "bridge": 10}, **fields)
    objects = {"car": 9000, "ship": 500, "bridge": 10}
    assert accuracy.weighted_map50(objects) == pytest.approx((40_000 + 30_000 + 100) / 1010)
    assert accuracy.weighted_map50({}) == 50


def test_a_stage_of_a_recipe_changes_only_what_it_names(tmp_path):
    text = "steps: 5\ndata: {a: {weight: 2, boxes: upright}, b: {}}\n"
    text += "stages: [{}, {seed: 1, data: {a: {weight: 3}}}]"
    first, second = read_stages(write(tmp_path / "r.yaml", text))
    assert (first.steps, first.seed, second.steps, second.seed) == (5, 0, 5, 1)
    assert second.data == {"a": SetOptions(weight=3, boxes="upright"), "b": SetOptions()}
    with pytest.raises(DataError, match=r"r\.yaml: channels"):
        read_stages(write(tmp_path / "r.yaml", "data: {a: {}}\ndetector: {channels: many}"))


@pytest.mark.slow
def test_a_recipe_adds_a_class_and_keeps_the_others(real_data, tmp_path):
    for split, count in (("train", 6), ("val", 3)):
        dota_set(tmp_path / "kayaks" / split, "kayak", count=count)
        dota_set(tmp_path / "desert" / split, boxes=[])
    text = "steps: 150\nbatch_size: 2\n"
    text += "data: {kayaks: {weight: 4}, desert: {classes: [kayak], mine_false_alarms: true}}"
    recipe, model = write(tmp_path / "r.yaml", text), tmp_path / "m"
    result = skewbox("train", "--recipe", recipe, "--init", "bundled", "-o", model)
    assert result.returncode == 0, result.stderr
    said = " ".join(result.stderr.split())
    assert "thresholds were not chosen anew: plane, baseball-diamond" in said
    assert "On desert/val, which has no objects, it reports 0" in said
    assert read_card(model).accuracy.ap50["kayak"] > 90
    before, after = (
        json.loads(skewbox("detect", real_data / "scenes" / "P0706.png", *options).stdout)
        for options in ((), ("--model", model))
    )
    ships = before["metadata"]["counts"]["ship"]
    assert after["metadata"]["counts"]["ship"] == pytest.approx(ships, rel=0.02)
    old, new = (load_detector(folder).state_dict() for folder in (BUNDLED_MODEL, model))
    torch.testing.assert_close({name: new[name] for name in old}, dict(old), rtol=0, atol=0)
