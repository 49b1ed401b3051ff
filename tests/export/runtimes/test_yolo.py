"""Importing and running YOLO-OBB graphs."""

import itertools
import json
import pickle
import subprocess
import sys
import zipfile

import numpy as np
import pytest

from harness.painted import write_raster
from harness.processes import skewbox
from skewbox.export import hardware, selection
from skewbox.export.selection import load_runtime
from skewbox.model.errors import BackendError, ModelError, SkewboxError
from skewbox.model.onnx_runtime import onnxruntime
from skewbox.model.store.card import YOLO_FILE, read_card
from skewbox.model.structures.nms import probiou_nms
from skewbox.service.cli import models
from support.yolo_graphs import traced_file, yolo_file

pytestmark = pytest.mark.slow

SHIP, PLANE = (40, 30, 30, 10, 0.5, 0.9, 0), (90, 80, 12, 24, 2.0, 0.6, 1)
FAINT = (20, 100, 10, 8, 0, 0.04, 0)


def imported(folder, rows=(SHIP, PLANE, FAINT), *arguments, **options):
    source = yolo_file(folder / "weights.bin", rows, *arguments, **options)
    models.import_weights(source, folder / "model")
    return folder / "model"


def tiles_of(reds, side=128):
    tiles = np.zeros((len(reds), side, side, 3), np.uint8)
    tiles[:, 1, 2, 0] = reds
    return tiles


@pytest.mark.parametrize("output", ["anchors", "nms", "end-to-end"])
@pytest.mark.parametrize(
    "options", [{}, {"shape": None}, {"shape": (128, 192)}, {"batch": 2}, {"half": True}], ids=str
)
def test_every_layout_gives_each_tile_its_own_boxes(tmp_path, output, options):
    runtime = load_runtime(imported(tmp_path, output=output, **options), tmp_path)
    assert runtime.card.yolo.output == output
    assert runtime.batch_size == options.get("batch", 1)
    bright, blank, dim = runtime.detect(tiles_of([255, 0, 51]))
    expected = np.array([SHIP[:5], (90, 80, 24, 12, 2 - np.pi / 2)])
    tolerance = 2e-3 if "half" in options else 1e-6
    assert bright.detections.boxes == pytest.approx(expected, abs=tolerance)
    assert bright.detections.labels.tolist() == [0, 1]
    assert bright.detections.scores == pytest.approx([0.9, 0.6], abs=tolerance)
    assert dim.detections.scores == pytest.approx([0.18, 0.12], abs=tolerance)
    assert (len(blank.detections), bright.crowded) == (0, False)


@pytest.mark.parametrize("shape", [(256, 256), (320, 512), (640, 256), (640, 640)])
def test_a_fixed_export_answers_any_tile_as_an_export_for_that_tile_would(tmp_path, shape):
    models.import_weights(traced_file(tmp_path / "a.onnx", (512, 384), batch=3), tmp_path / "m")
    card = read_card(tmp_path / "m")
    assert (card.yolo.shape, card.yolo.batch, card.tile_sides[-1]) == (None, 1, 640)
    images = np.random.default_rng(0).random((1, 3, *shape), np.float32) ** 200
    own, expected = (
        onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]).run(
            None, {"images": images}
        )
        for path in (tmp_path / "m" / YOLO_FILE, traced_file(tmp_path / "b.onnx", shape))
    )
    np.testing.assert_allclose(own, expected, rtol=1e-6, atol=1e-7)


def test_a_graph_that_uses_its_shape_in_an_unknown_way_is_kept_as_it_is(tmp_path):
    source = traced_file(tmp_path / "a.onnx", (256, 256), uneven=True)
    models.import_weights(source, tmp_path / "m")
    assert read_card(tmp_path / "m").yolo.shape == (256, 256)
    assert (tmp_path / "m" / YOLO_FILE).read_bytes() == source.read_bytes()


def test_the_card_is_read_from_the_file(tmp_path):
    card = read_card(imported(tmp_path, output="nms", shape=None, cap=300))
    assert (card.name, card.classes) == ("model", ("ship", "plane"))
    assert (card.licence, card.yolo.max_detections) == ("AGPL-3.0 License", 300)
    # A tile of 256 has fewer anchors than the graph takes for its NMS.
    assert card.tile_sides == (384, 512, 640, 768)
    assert card.training_data.startswith("boats.yaml")


@pytest.mark.parametrize(
    ("output", "count", "score", "crowded"),
    [
        ("end-to-end", 8, 0.9, True),
        ("end-to-end", 7, 0.9, False),
        ("end-to-end", 8, 0.1, False),
        ("nms", 4, 0.9, True),
        ("nms", 3, 0.9, False),
        ("anchors", 300, 0.9, False),
    ],
)
def test_a_tile_is_crowded_when_the_cap_may_have_cut_an_object(
    tmp_path, output, count, score, crowded
):
    rows = [(i % 20 * 6, i // 20 * 6, 4, 2, 0, score, 0) for i in range(count)]
    (result,) = load_runtime(imported(tmp_path, rows, output), tmp_path).detect(tiles_of([255]))
    assert (len(result.detections), result.crowded) == (count, crowded)


def test_neighbouring_anchors_give_one_box_a_class(tmp_path):
    rows = [(41, 30, 30, 10, 0.5, 0.8, 0), SHIP, (*SHIP[:5], 0.7, 1), (9, 9, 0, 5, 0, 0.9, 0)]
    (result,) = load_runtime(imported(tmp_path, rows), tmp_path).detect(tiles_of([255]))
    assert result.detections.scores == pytest.approx([0.9, 0.7])


@pytest.mark.parametrize("seed", range(3))
def test_gaussian_nms_agrees_with_comparing_every_pair_by_matrices(seed):
    rng = np.random.default_rng(seed)
    boxes = rng.uniform([0, 0, 10, 8, -0.6], [40, 40, 60, 30, 0.6], (120, 5))
    scores, groups = rng.random(120), rng.integers(0, 2, 120)
    spreads = []
    for *_, w, h, angle in boxes:
        turn = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
        spreads.append(turn @ np.diag([w * w, h * h]) @ turn.T / 12)
    order, dropped = np.argsort(-scores).tolist(), set()
    for i, j in itertools.combinations(order, 2):
        mean, gap = (spreads[i] + spreads[j]) / 2, boxes[i, :2] - boxes[j, :2]
        sizes = np.linalg.det([mean, spreads[i], spreads[j]])
        distance = gap @ np.linalg.solve(mean, gap) / 8 + np.log(sizes) @ [0.5, -0.25, -0.25]
        if groups[i] == groups[j] and 1 - np.sqrt(1 - np.exp(-distance)) > 0.7:
            dropped.add(j)
    assert 10 < len(dropped) < 110
    assert probiou_nms(boxes, scores, groups, 0.7).tolist() == [
        i for i in order if i not in dropped
    ]


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"task": "detect"}, "task=obb"),
        ({"task": "segment"}, "task=obb"),
        ({"task": None}, "yolo export"),
        ({"names": {0: "ship"}}, "yolo export"),
        ({"names": {0: "a", 1: "a"}}, "--classes"),
        ({"channels": 10}, "RGB"),
    ],
)
def test_another_kind_of_graph_is_refused_and_leaves_nothing(tmp_path, metadata, message):
    with pytest.raises(ModelError, match=message):
        imported(tmp_path, **metadata)
    assert [path.name for path in tmp_path.iterdir()] == ["weights.bin"]


def test_other_files_are_refused_with_the_remedy(tmp_path):
    whole, path = yolo_file(tmp_path / "a.onnx", [SHIP]).read_bytes(), tmp_path / "a.onnx"
    for content, message in ((whole[:999], "damaged"), (b"<html>", "web page"), (b"", "neither")):
        path.write_bytes(content)
        with pytest.raises(ModelError, match=message):
            models.import_weights(path, tmp_path / "model")
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("best/data.pkl", pickle.GLOBAL + b"ultralytics.nn.tasks\nOBBModel\n.")
    with pytest.raises(ModelError, match="yolo export"):
        models.import_weights(path, tmp_path / "model")
    path.write_bytes(whole)
    with pytest.raises(SkewboxError, match="no int8 form"):
        models.import_weights(path, tmp_path / "model", data=tmp_path)
    assert list(tmp_path.iterdir()) == [path]


def test_a_model_is_never_overwritten_and_a_damaged_one_is_named(tmp_path):
    model = imported(tmp_path)
    graph = (model / YOLO_FILE).read_bytes()
    with pytest.raises(ModelError, match="already exists"):
        imported(tmp_path, [PLANE])
    models.export(str(model), tmp_path / "copy")
    assert (model / YOLO_FILE).read_bytes() == (tmp_path / "copy" / YOLO_FILE).read_bytes() == graph
    with pytest.raises(SkewboxError, match="another model"):
        models.export(None, model)
    (model / YOLO_FILE).write_bytes(graph[:999])
    with pytest.raises(ModelError, match="import the model again"):
        load_runtime(model, tmp_path)


def test_only_onnx_runtime_is_tried(tmp_path, monkeypatch):
    model, tried = imported(tmp_path), []
    monkeypatch.setattr(hardware, "gpu_identity", lambda: "a pretend GPU")

    def fail(candidate, *_):
        tried.append(candidate.backend)
        raise BackendError("no GPU")

    monkeypatch.setattr(selection, "validate_backend", fail)
    runtime = load_runtime(model, tmp_path)
    assert (tried, len(runtime.warnings)) == (["onnxruntime-cuda"], 1)
    with pytest.raises(BackendError, match="is a YOLO graph"):
        load_runtime(model, tmp_path, "torch")
    with pytest.raises(ModelError, match="fine-tune"):
        _ = runtime.card.network


def test_import_detect_and_check_need_no_extra(tmp_path):
    def plain(*arguments):
        hide = "sys.modules.update(dict.fromkeys(['torch', 'onnxscript', 'timm', 'safetensors']))"
        code = f"import sys; {hide}; from skewbox.service.cli import main; main()"
        command = [sys.executable, "-c", code, *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    model = tmp_path / "model"
    plain("import", yolo_file(tmp_path / "a.onnx", [SHIP, PLANE]), "-o", model, "--gsd", 0.5)
    assert read_card(model).gsd_range_m == (0.5, 0.5)
    image = write_raster(tmp_path / "a.tif", tiles_of([255], side=100)[0])
    answer = json.loads(plain("detect", image, "--model", model))
    assert answer["metadata"]["counts"] == {"ship": 1, "plane": 1}
    checked = skewbox("check", model, SKEWBOX_DATA_DIR=str(tmp_path), COLUMNS="200")
    rows = {line.split()[0]: line for line in checked.stdout.splitlines()}
    assert "passed" in rows["onnxruntime"]
    assert "is a YOLO graph" in rows["torch"]
