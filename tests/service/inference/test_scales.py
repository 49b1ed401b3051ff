"""Each class is searched at the scale that suits its size on the ground."""

import numpy as np
import pytest

from harness.geometry import feature_boxes, matched_share
from harness.painted import PaintRuntime, paint, search, write_raster
from skewbox.model.store.card import ClassSize
from skewbox.model.structures.detections import Detections
from skewbox.service.inference.batcher import Batcher
from skewbox.service.inference.merging import merge
from skewbox.service.inference.scales import too_small_to_see

# Here the ships are small boats, which need enlarging, and the planes can be reduced.
SIZES = {
    "gsd_range_m": (0.1, 3.0),
    "enlarge_to_m": 0.4,
    "class_lengths_m": {"ship": 5.2, "plane": 60},
    "class_sizes": {
        "ship": ClassSize(length_range_m=(2, 20), reduce_to_m=0.4),
        "plane": ClassSize(length_range_m=(5, 200), reduce_to_m=1.6),
    },
}
BOATS = [(100 + 150 * i, 60, 24, 10, i) for i in range(15)]
PLANES = [(200 + 260 * i, 400 + 190 * j, 60 + 10 * j, 50, i) for i in range(8) for j in range(9)]


@pytest.fixture(scope="module")
def measured():
    runtime = PaintRuntime()
    runtime.card = runtime.card.model_copy(update=SIZES)
    with Batcher(runtime) as batcher:
        yield batcher


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    return write_raster(
        tmp_path_factory.mktemp("scene") / "a.tif", paint(2400, 2200, BOATS, PLANES)
    )


def of_class(answer, name):
    features = [own for own in answer["features"] if own["properties"]["class"] == name]
    return [(own["geometry"], own["properties"]) for own in features]


@pytest.mark.parametrize("gsd", [None, 0.15, 0.3, 0.5, 0.7, 1.2])
def test_one_class_alone_gives_the_objects_of_a_full_search(measured, scene, gsd):
    everything = search(measured, scene, gsd=gsd)
    for name in ("ship", "plane"):
        alone = search(measured, scene, gsd=gsd, classes=name)
        assert of_class(alone, name) == of_class(everything, name)
    assert len(alone["features"]) == len(PLANES)
    assert matched_share(PLANES, feature_boxes(alone), 0.8) == 1


def test_only_the_levels_that_a_class_needs_are_run(measured, scene):
    tiles = {
        classes: search(measured, scene, gsd=0.5, classes=classes)["metadata"]["tiles"]
        for classes in ("ship", "plane", "ship,plane")
    }
    assert tiles["ship"] + tiles["plane"] == tiles["ship,plane"] > 8 * tiles["plane"]


@pytest.mark.parametrize(("gsd", "scale"), [(0.3, 1), (0.5, 1.25), (0.8, 2), (1.2, 1), (3, 1)])
def test_imagery_is_enlarged_only_while_its_smallest_class_is_visible(measured, scene, gsd, scale):
    assert search(measured, scene, gsd=gsd)["metadata"]["scale"] == scale


def test_a_class_that_cannot_be_seen_costs_nothing_and_is_named(measured, scene):
    metadata = search(measured, scene, gsd=1.2, classes="ship")["metadata"]
    assert (metadata["tiles"], metadata["counts"], metadata["unseen_classes"]) == (0, {}, ["ship"])
    (warning,) = metadata["warnings"]
    assert "Too small to count here: ship" in warning


def test_a_box_of_an_impossible_size_is_dropped_only_where_the_resolution_is_known(
    measured, tmp_path
):
    ships = [(100, 100, 30, 10, 0), (300, 300, 120, 30, 0), (400, 50, 5, 4, 0)]
    path = write_raster(tmp_path / "a.tif", paint(500, 500, ships))
    assert len(search(measured, path)["features"]) == 3
    assert matched_share(feature_boxes(search(measured, path, gsd=0.3)), ships[:1], 0.8) == 1


def test_each_class_has_its_own_default_threshold(scene):
    runtime = PaintRuntime()
    runtime.card = runtime.card.model_copy(update={"class_min_scores": {"plane": 0.85}})
    with Batcher(runtime) as batcher:
        low, default = search(batcher, scene, min_score=0.3), search(batcher, scene)
        assert search(batcher, scene, classes="plane")["metadata"]["min_score"] == 0.85
    assert of_class(default, "ship") == of_class(low, "ship")
    strong = [own for own in of_class(low, "plane") if own[1]["score"] >= 0.85]
    assert of_class(default, "plane") == strong
    assert 0 < len(strong) < len(PLANES)


def test_a_part_gives_way_to_its_whole_but_not_a_neighbour_or_another_class():
    whole, bow, tug = (200, 100, 300, 40, 0), (320, 100, 50, 30, 0), (200, 126, 40, 16, 0)
    boxes = np.array([whole, bow, tug, bow], float)
    found = Detections(boxes, np.array([0.9, 0.7, 0.7, 0.7]), np.array([0, 0, 0, 1]))
    merged = merge([found.with_columns(cut_by=np.full((4, 4), np.nan))], min_score=0.3, max_iou=0.2)
    np.testing.assert_array_equal(merged.boxes, boxes[[0, 2, 3]])


def test_a_large_box_that_two_levels_agree_on_scores_higher_whatever_the_threshold():
    def level(boxes, scores):
        found = Detections(np.array(boxes, float), np.array(scores), np.zeros(len(scores), int))
        return found.with_columns(cut_by=np.full((len(scores), 4), np.nan))

    fine = level([(400, 100, 320, 40, 0), (400, 500, 320, 40, 0)], [0.4, 0.55])
    coarse = level([(100, 25, 80, 10, 0)], [0.5])
    scores = [
        merge([fine, coarse], min_score=least, max_iou=0.2, first_levels=[0]).scores.tolist()
        for least in (0.05, 0.58)
    ]
    assert scores == [pytest.approx([0.6, 0.55]), pytest.approx([0.6])]


@pytest.mark.parametrize("name", ["small_vehicle", "Small Vehicle", "small-vehicle"])
def test_a_class_of_dota_is_known_to_be_small_however_it_is_spelt(name):
    card = PaintRuntime().card.model_copy(update={"classes": (name, "ship")})
    assert too_small_to_see(card, 3) == [name]
