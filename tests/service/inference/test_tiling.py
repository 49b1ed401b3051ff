"""Seams, edges and crowds, with a runtime that is exact within each tile."""

from itertools import pairwise
from threading import current_thread

import numpy as np
import pytest
import rasterio
import shapely
from PIL import Image
from rasterio.windows import Window

from harness.geometry import feature_boxes, matched_share
from harness.painted import PaintRuntime, paint, search, write_raster
from skewbox.export.runtimes.base import TileResult
from skewbox.model.structures.detections import Detections
from skewbox.service.core.errors import UnusableImageError
from skewbox.service.inference import blocks
from skewbox.service.inference.batcher import Batcher
from skewbox.service.inference.blocks import BlockReader, BlockResult, BlockRunner
from skewbox.service.inference.merging import merge
from skewbox.service.inference.options import DetectOptions
from skewbox.service.inference.pipeline import postprocess
from skewbox.service.inference.plan import open_plan
from skewbox.service.inference.tiling import plan_spans
from skewbox.service.io.sources import Source
from skewbox.service.raster.reader import SceneReader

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


class ShortSighted(PaintRuntime):
    """Like a trained model, it cannot find what is far larger than its training crops."""

    def detect(self, tiles):
        results = super().detect(tiles)
        return [TileResult(r.detections[r.detections.boxes[:, 2] < 380], False) for r in results]


@pytest.mark.parametrize(
    ("ship", "gsd"), [((1500, 1400, 1300, 190, 0.6), None), ((1700, 1500, 3000, 420, 0.5), 0.1)]
)
def test_a_coarser_pass_finds_an_object_that_is_too_large_for_the_model(tmp_path, ship, gsd):
    boats = [(100 + 90 * i, 60, 60, 20, i) for i in range(30)]
    with Batcher(ShortSighted()) as batcher:
        assert_finds_exactly(batcher, tmp_path, (3400, 3000), [ship, *boats], gsd=gsd)


def test_a_coarser_pass_adds_no_object_of_an_impossible_size(tmp_path):
    path = write_raster(tmp_path / "a.tif", paint(1000, 1000, planes=[(500, 500, 700, 600, 0)]))
    with Batcher(ShortSighted()) as batcher:
        counts = [search(batcher, path, gsd=gsd)["metadata"]["counts"] for gsd in (0.1, 0.9)]
    assert counts == [{"plane": 1}, {}]


def test_blocks_give_the_same_results_in_any_order_and_through_storage(painted, tmp_path):
    ships = [(x, 900 + x // 9, 90 + x // 20, 70, x) for x in range(400, 9000, 700)]
    source = Source(write_raster(tmp_path / "a.tif", paint(9203, 2501, ships)), "a.tif")
    card, options = painted.runtime.card, DetectOptions(gsd=0.2, scale=0.9)
    with open_plan(source, card, options) as plan:
        indices = range(len(plan.blocks))
        together = [result.to_bytes() for result in BlockRunner(plan, painted).blocks(indices)]
    assert {block.level for block in plan.blocks} == {0, 1, 2}
    with open_plan(source, card, plan.options) as again:
        apart = [
            next(BlockRunner(again, painted).blocks([i])).to_bytes() for i in reversed(indices)
        ]
        answer = postprocess(again, [*map(BlockResult.from_bytes, together)], painted.runtime, 0)
    assert (again.fingerprint, apart[::-1]) == (plan.fingerprint, together)
    assert answer.metadata.counts == {"ship": len(ships)}
    assert matched_share(ships, answer.detections.boxes, 0.85) == 1


def test_every_pass_shares_one_reading_of_the_file(painted, tmp_path, monkeypatch):
    read, windows = SceneReader.read, []
    monkeypatch.setattr(SceneReader, "read", lambda *a: windows.append(Window(*a[1:5])) or read(*a))
    search(painted, write_raster(tmp_path / "a.tif", paint(2500, 2500)), gsd=0.15)
    assert sum(window.width * window.height for window in windows) < 1.3 * 2500**2


@pytest.mark.parametrize("tiled", [True, False])
def test_several_readers_give_the_same_answer_and_report_damage(
    painted, tmp_path, monkeypatch, tiled
):
    ships = [(300, y, 120, 40, y) for y in range(200, 7000, 300)]
    path = write_raster(tmp_path / "a.tif", paint(600, 7200, ships), tiled=tiled)
    alone = search(painted, path)["features"]
    read, threads = SceneReader.read, set()
    monkeypatch.setattr(blocks, "usable_cores", lambda: 4)
    monkeypatch.setattr(SceneReader, "read", lambda *a: threads.add(current_thread()) or read(*a))
    assert (search(painted, path)["features"], len(alone)) == (alone, len(ships))
    assert len(threads) == 3
    path.write_bytes(path.read_bytes()[:9_000_000])
    with pytest.raises(UnusableImageError, match="cut short"):
        search(painted, path)
    assert not any(thread.is_alive() for thread in threads)


def test_a_coarse_block_is_the_scene_averaged(painted, tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (1503, 2710, 3), np.uint8)
    source = Source(write_raster(tmp_path / "a.tif", pixels), "a.tif")
    with open_plan(source, painted.runtime.card, DetectOptions()) as plan:
        (coarse,) = BlockReader(plan).read([len(plan.blocks) - 1], streams=1)
    np.testing.assert_array_equal(coarse, Image.fromarray(pixels[:1500, :2708]).reduce(4))


def test_a_model_with_one_tile_size_still_spreads_out_a_crowd(tmp_path):
    runtime = PaintRuntime(cap=600)
    runtime.card = runtime.card.model_copy(update={"tile_sides": (1024,)})
    with Batcher(runtime) as batcher:
        metadata = assert_finds_exactly(batcher, tmp_path, (1024, 1024), CAR_PARK)["metadata"]
    assert metadata["warnings"] == []


@pytest.mark.parametrize(("dtype", "haze"), [("uint8", 0), ("uint16", 200)])
def test_a_sparse_file_costs_only_what_it_stores(painted, tmp_path, dtype, haze):
    shape = {"width": 100_000, "height": 100_000, "count": 3, "dtype": dtype}
    with rasterio.open(tmp_path / "a.tif", "w", **shape, tiled=True, sparse_ok=True) as dataset:
        patch = paint(700, 700, [(300, 400, 120, 30, 1)]).astype(dtype) + haze
        dataset.write(np.moveaxis(patch, 2, 0), window=((63_000, 63_700), (97_100, 97_800)))
    answer = search(painted, tmp_path / "a.tif")
    assert matched_share([(97_400, 63_400, 120, 30, 1)], feature_boxes(answer), 0.9) == 1
    assert (len(answer["features"]), answer["metadata"]["tiles"] < 9) == (1, True)


def test_a_million_boxes_merge_to_one_an_object():
    x, y = np.mgrid[:707, :708].reshape(2, -1) * 20.0
    cars = np.column_stack([x, y, np.full((len(x), 3), (14, 7, 0.4))])
    scores = np.random.default_rng(0).uniform(0.5, 1, 2 * len(x))
    twice = Detections(np.vstack([cars, cars + 0.05]), scores, np.zeros(2 * len(x), int))
    placed = twice.with_columns(cut_by=np.full((len(twice), 4), np.nan))
    merged = merge([placed], min_score=0.3, max_iou=0.2)
    np.testing.assert_array_equal(merged.scores, np.sort(scores.reshape(2, -1).max(axis=0))[::-1])
