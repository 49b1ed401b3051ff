"""Seams, edges and crowds, with a runtime that is exact within each tile."""

from itertools import pairwise

import numpy as np
import pytest
import shapely
from PIL import Image

from skewbox.service.scene.batcher import Batcher
from skewbox.service.scene.tiling import plan_spans
from support.geometry import feature_boxes, matched_share
from support.painted import PaintRuntime, paint, search, write_raster

SIDES = (256, 384, 512, 640, 768, 1024)


def assert_finds_exactly(batcher, folder, size, ships, min_iou=0.85, **options):
    answer = search(batcher, write_raster(folder / "scene.tif", paint(*size, ships)), **options)
    assert len(answer["features"]) == len(ships)
    assert matched_share(ships, feature_boxes(answer), min_iou) == 1
    return answer


def test_tiles_cover_any_extent_with_the_overlap_and_pad_only_small_scenes():
    for extent in [1, 255, 256, 257, 1024, 1025, *np.random.default_rng(0).integers(1, 30000, 200)]:
        spans = plan_spans(extent, SIDES, 200)
        assert (spans[0].start, spans[-1].end) == (0, extent)
        assert len(spans) == 1 or all(span.end - span.start == span.side for span in spans)
        for first, second in pairwise(spans):
            assert first.end - second.start >= 200
            assert first.core[1] == second.core[0]


@pytest.mark.parametrize("seed", range(4))
def test_every_object_gets_one_whole_box_wherever_the_seams_fall(painted, tmp_path, seed):
    rng = np.random.default_rng(seed)
    width, height = rng.integers(1900, 2900, 2)
    pitch = (90, 200, 400, 620)[seed]
    ships = [
        (
            x + rng.uniform(-4, 4),
            y,
            rng.uniform(0.5, 0.8) * pitch,
            20 + pitch / 20,
            rng.uniform(-2, 2),
        )
        for x in range(pitch // 2, width - pitch // 2, pitch)
        for y in range(pitch // 2, height - pitch // 2, pitch)
    ]
    assert_finds_exactly(painted, tmp_path, (width, height), ships)


@pytest.mark.parametrize(
    "ship",
    [
        (924, 400, 300, 40, 0),
        (924, 924, 300, 40, 0.8),
        (924, 924, 260, 250, 0),
        (924, 700, 1700, 60, 0.3),
    ],
    ids=["across a seam", "on a corner", "square on a corner", "longer than a tile"],
)
def test_an_object_longer_than_the_overlap_is_stitched(painted, tmp_path, ship):
    answer = assert_finds_exactly(painted, tmp_path, (1848, 1848), [ship], min_iou=0.9)
    assert answer["metadata"]["tiles"] == 4 + 1


def test_long_ships_moored_side_by_side_across_a_seam_stay_apart(painted, tmp_path):
    ships = [(924, 300 + 34 * i, 400, 30, 0) for i in range(8)]
    assert_finds_exactly(painted, tmp_path, (1848, 700), ships)


@pytest.mark.parametrize(
    ("size", "ship"),
    [
        ((1100, 1100), (1090, 1092, 16, 8, 0)),
        ((200, 200), (100, 90, 50, 20, 1)),
        ((30, 9000), (15, 8900, 60, 14, 1.57)),
    ],
)
def test_awkward_scene_sizes(painted, tmp_path, size, ship):
    assert_finds_exactly(painted, tmp_path, size, [ship])


def test_a_single_pixel(painted, tmp_path):
    Image.new("RGB", (1, 1), "grey").save(tmp_path / "dot.png")
    assert search(painted, tmp_path / "dot.png")["features"] == []


def test_a_box_that_overhangs_the_edge_stays_a_rectangle(painted, tmp_path):
    path = write_raster(tmp_path / "edge.tif", paint(300, 300, [(290, 150, 120, 30, 0.7)]))
    (feature,) = search(painted, path)["features"]
    outline = shapely.geometry.shape(feature["geometry"])
    assert outline.bounds[2] > 305
    assert outline.area == pytest.approx(outline.oriented_envelope.area, rel=1e-4)


def test_blank_tiles_cost_nothing(painted, tmp_path):
    pixels = np.zeros((2672, 2672, 3), np.uint8)
    pixels[:400, :400] = paint(400, 400, [(200, 200, 80, 20, 0)])
    metadata = search(painted, write_raster(tmp_path / "collar.tif", pixels))["metadata"]
    assert (metadata["tiles"], metadata["counts"]) == (1 + 1, {"ship": 1})


CAR_PARK = [(12 + 20 * i, 10 + 17 * j, 14, 8, 0) for i in range(50) for j in range(60)]


def test_a_crowded_tile_is_run_again_as_smaller_ones(tmp_path):
    with Batcher(PaintRuntime(cap=600)) as batcher:
        metadata = assert_finds_exactly(batcher, tmp_path, (1024, 1024), CAR_PARK)["metadata"]
    assert (metadata["tiles"], metadata["warnings"]) == (1 + 4 + 16 + 1, [])


def test_a_tile_that_stays_crowded_is_named(tmp_path):
    with Batcher(PaintRuntime(cap=100)) as batcher:
        answer = search(batcher, write_raster(tmp_path / "cars.tif", paint(1024, 1024, CAR_PARK)))
    (warning,) = answer["metadata"]["warnings"]
    assert "crowded" in warning
    assert "(0, 0)" in warning


def test_classes_and_min_score_filter_the_answer(painted, tmp_path):
    pixels = paint(1024, 1024, CAR_PARK[:500], planes=[(900, 900, 60, 40, 0)])
    path = write_raster(tmp_path / "mixed.tif", pixels)
    assert search(painted, path, classes="plane")["metadata"]["counts"] == {"plane": 1}
    scores = [f["properties"]["score"] for f in search(painted, path)["features"]]
    strong = [f["properties"]["score"] for f in search(painted, path, min_score=0.8)["features"]]
    assert scores == sorted(scores, reverse=True)
    assert 0 < len(strong) < len(scores)
    assert strong == [score for score in scores if score >= 0.8]


@pytest.mark.parametrize("scale", [0.37, 2.5])
def test_scale_never_changes_the_units(painted, tmp_path, scale):
    ships = [(200 + 330 * i, 150 + 110 * i, 180, 70, i) for i in range(9)]
    answer = assert_finds_exactly(painted, tmp_path, (3101, 1203), ships, scale=scale)
    assert answer["metadata"]["scale"] == scale
    centres = np.sort(feature_boxes(answer)[:, :2], axis=0)
    np.testing.assert_allclose(centres, np.array(ships)[:, :2], atol=1.5)
