"""The bundled model on real scenes, through a real server and the real command."""

import json
from dataclasses import astuple

import numpy as np
import pytest
import shapely
from PIL import Image

from harness.geometry import feature_boxes, matched_share
from harness.ground import PLACES, assert_agrees_with_pyproj
from harness.painted import write_raster
from harness.processes import skewbox
from skewbox.export.runtimes.onnx import OnnxCpuRuntime
from skewbox.export.runtimes.pytorch import TorchRuntime
from skewbox.model.data.samples import Objects
from skewbox.model.engine.metrics import rank_by_class
from skewbox.model.store.card import BUNDLED_MODEL, read_card
from skewbox.model.structures.detections import Detections
from skewbox.service.datasets.dota import read_label_file

pytestmark = pytest.mark.slow

COMMON = "small-vehicle ship large-vehicle plane storage-tank harbor tennis-court swimming-pool"


@pytest.fixture(scope="module")
def marina(real_data):
    return np.asarray(Image.open(real_data / "scenes" / "P0706.png"))


def ship_ap(answer, real_data, offset=(0, 0)):
    scores = np.array([feature["properties"]["score"] for feature in answer["features"]])
    found = Detections(
        feature_boxes(answer) - [*offset, 0, 0, 0], scores, np.zeros(len(scores), int)
    )
    truth = read_label_file(real_data / "scenes" / "P0706.txt").objects(["ship"])
    return 100 * rank_by_class([(found, truth)])[0].average_precision()


def test_validation_accuracy_on_both_backends(real_data, server):
    command = "eval", "--data", real_data / "isaid" / "val", "--json"
    by_default, exported, reference = (
        json.loads(skewbox(*command, *options.split()).stdout)
        for options in ("", "--backend onnxruntime --precision fp32", "--backend torch")
    )
    common = np.mean([exported["ap50"][name] for name in COMMON.split()])
    assert common >= 72
    assert exported["common_map50"] == pytest.approx(common, abs=0.01)
    on_card = server.client.get("/models").json()["models"][0]["accuracy"]
    for mean in ("common_map50", "map50"):
        assert reference[mean] == pytest.approx(exported[mean], abs=0.3)
        assert by_default[mean] > exported[mean] - 0.5
        assert on_card[mean] == pytest.approx(exported[mean], abs=0.1)


def test_a_marina_posted_whole(real_data, server):
    assert (
        ship_ap(server.detect(real_data / "scenes" / "P0706.png", classes="ship"), real_data) >= 90
    )


def test_the_marina_wherever_the_seams_fall(real_data, server, marina, tmp_path):
    aps = []
    for offset in [(0, 0), (333, 517), (650, 120), (737, 666)]:
        pixels = np.zeros((2600, 2600, 3), np.uint8)
        pixels[offset[1] :, offset[0] :][: marina.shape[0], : marina.shape[1]] = marina
        answer = server.detect(write_raster(tmp_path / "a.tif", pixels), classes="ship")
        aps.append(ship_ap(answer, real_data, offset))
        outlines = np.array([shapely.geometry.shape(f["geometry"]) for f in answer["features"]])
        first, second = shapely.STRtree(outlines).query(outlines)
        first, second = outlines[first[first < second]], outlines[second[first < second]]
        shared = shapely.area(shapely.intersection(first, second))
        assert (shared / shapely.area(shapely.union(first, second))).max() < 0.3
    assert min(aps) >= max(90, max(aps) - 3)


def test_a_mosaic_of_validation_tiles_scores_as_they_do_singly(real_data, server, tmp_path):
    card, folder = read_card(BUNDLED_MODEL), real_data / "isaid" / "val"
    pixels, truth = np.zeros((20 * 512, 24 * 512, 3), np.uint8), []
    for place, path in enumerate(np.random.default_rng(0).permutation(sorted(folder.glob("*/*g")))):
        top, left = place // 24 * 512, place % 24 * 512
        pixels[top : top + 512, left : left + 512] = Image.open(path)
        truth.append(
            read_label_file(folder / "labelTxt" / f"{path.stem}.txt").objects(card.classes)
        )
        truth[-1].boxes[:, :2] += left, top
    answer = server.detect(write_raster(tmp_path / "a.tif", pixels, tiled=True), min_score=0.05)
    properties = [feature["properties"] for feature in answer["features"]]
    found = Detections(
        feature_boxes(answer),
        np.array([own["score"] for own in properties]),
        np.array([card.classes.index(own["class"]) for own in properties]),
    )
    objects = Objects(*map(np.concatenate, zip(*map(astuple, truth), strict=True)))
    rankings = rank_by_class([(found, objects)])
    aps = {card.classes[i]: 100 * ranking.average_precision() for i, ranking in rankings.items()}
    assert np.mean([aps[name] for name in COMMON.split()]) > card.accuracy.common_map50 - 2
    assert np.mean(list(aps.values())) > card.accuracy.map50 - 2


def test_one_picture_in_every_form_gives_the_same_boxes(server, marina, tmp_path):
    rgb = marina[300:900, 300:1000]
    infrared, opaque = rgb[..., 1:2] // 2 + 30, np.full_like(rgb[..., :1], 255)
    identical = [
        (rgb, {"driver": "COG"}),
        (rgb, {"tiled": True, "bigtiff": "yes", "compress": "lzw", "interleave": "band"}),
        (rgb, {"driver": "JP2OpenJPEG", "reversible": True, "quality": 100}),
        (rgb, {"driver": "WEBP", "lossless": True}),
        *((rgb, {"driver": driver}) for driver in ("NITF", "PNG", "BMP")),
        (rgb[..., ::-1], {"tags": "blue green red"}),
        (np.dstack([rgb, opaque]), {"tags": "red green blue alpha"}),
        (np.dstack([rgb, infrared]), {"tags": "red green blue alpha"}),
        (
            np.dstack([infrared, rgb[..., :0:-1], infrared, rgb[..., :1], *[infrared] * 3]),
            {"names": ("coastal", "blue", "green", "yellow", "red", "red edge", "nir", "nir2")},
        ),
    ]
    alike = [
        (rgb, {"driver": "JPEG", "quality": 90}),
        (rgb, {"driver": "WEBP", "quality": 90}),
        (rgb, {"driver": "JP2OpenJPEG"}),
        (rgb * np.uint16(16), {}),
        (rgb / np.float32(700), {}),
    ]
    expected, *answers = (
        server.detect(write_raster(tmp_path / str(number), pixels, **profile))
        for number, (pixels, profile) in enumerate([(rgb, {}), *identical, *alike])
    )
    assert len(expected["features"]) > 200
    for answer in answers[: len(identical)]:
        assert answer["features"] == expected["features"]
    for answer in answers[len(identical) :]:
        assert matched_share(feature_boxes(expected), feature_boxes(answer), 0.5) >= 0.85


def test_a_full_tile_of_marina_needs_no_second_pass(server, marina, tmp_path):
    metadata = server.detect(write_raster(tmp_path / "a.tif", marina[:1024, :1024]))["metadata"]
    assert metadata["counts"]["ship"] > 450
    # The tile, and its coarse pass.
    assert metadata["tiles"] == 2


@pytest.mark.parametrize("place", ["utm", "web mercator at 60 north", "us feet", "rotated"])
def test_a_located_scene_agrees_with_pyproj(real_data, server, tmp_path, place):
    plain = real_data / "scenes" / "P1888.png"
    crs, transform = PLACES[place]
    pixels = np.asarray(Image.open(plain))
    answer = server.detect(write_raster(tmp_path / "a.tif", pixels, crs=crs, transform=transform))
    assert_agrees_with_pyproj(answer, crs, transform)
    np.testing.assert_array_equal(feature_boxes(answer), feature_boxes(server.detect(plain)))
    assert (
        matched_share(read_label_file(plain.with_suffix(".txt")).boxes, feature_boxes(answer), 0.5)
        > 0.85
    )


@pytest.mark.parametrize("rest", ["nothing", "water", "cloud"])
def test_sixteen_bits_give_nearly_the_same_boxes(server, marina, tmp_path, rest):
    rng = np.random.default_rng(0)
    if rest == "water":
        pixels = rng.normal([30, 45, 50], 1.5, (4000, 4000, 3))
    else:
        pixels = rng.normal(900, 8, (400, 670 if rest == "cloud" else 400, 3))
    pixels[:400, :400] = marina[300:700, 300:700]
    shown = pixels.clip(0, 255).astype(np.uint8)
    expected = server.detect(write_raster(tmp_path / "8.tif", shown), classes="ship")
    deep = server.detect(
        write_raster(tmp_path / "16.tif", (16 * pixels).astype(np.uint16)), classes="ship"
    )
    assert matched_share(feature_boxes(expected), feature_boxes(deep), 0.6) > 0.9


@pytest.mark.parametrize(
    ("name", "cause"),
    [("complex_sar.tif", "complex"), ("gcps.tif", "too coarse"), ("coarse.jp2", "too coarse")],
)
def test_unsuitable_rasters_are_refused_by_name(real_data, server, name, cause):
    response = server.post(real_data / "rasters" / name)
    assert response.status_code == 422
    assert cause in response.json()["detail"]


def test_no_truncated_raster_causes_a_server_error(real_data, server):
    for path in sorted((real_data / "rasters").iterdir()):
        for share in (0.001, 0.1, 0.6):
            body = path.read_bytes()[: int(share * path.stat().st_size)]
            assert server.client.post("/detect", content=body).status_code in (415, 422), (
                path,
                share,
            )


def test_half_precision_gives_the_same_boxes_and_its_cost_is_on_the_card(real_data):
    card = read_card(BUNDLED_MODEL)
    assert card.accuracy.map50 - card.fp16_accuracy.map50 < 0.3
    tile = np.array(Image.open(real_data / "scenes" / "P0706.png"))[None, 500:1012, 500:1012]
    full, half = (
        runtime.detect(tile)[0].detections
        for runtime in (OnnxCpuRuntime(BUNDLED_MODEL), TorchRuntime(BUNDLED_MODEL, "fp16"))
    )
    for own, other in ((full, half), (half, full)):
        reported = own.boxes[own.scores >= card.min_score]
        assert len(reported) > 100
        assert matched_share(reported, other.boxes, 0.9) > 0.95
