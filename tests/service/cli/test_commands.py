import json
import shutil
import subprocess

import numpy as np
import pytest
from PIL import Image

from harness.geometry import feature_boxes, matched_share
from harness.painted import paint
from harness.processes import SKEWBOX, skewbox, wait_until
from skewbox.model.host import cpu_features
from skewbox.model.store.card import BUNDLED_MODEL, files_of, read_card
from skewbox.model.structures.boxes import corners

pytestmark = pytest.mark.slow


def assert_fails(result, cause):
    assert result.returncode != 0
    assert result.stdout == ""
    assert "Traceback" not in result.stderr
    assert cause in result.stderr.splitlines()[-1]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Painted kayaks and tents, neither of which the bundled model knows."""
    root, rng = tmp_path_factory.mktemp("data"), np.random.default_rng(0)
    for split, count in (("train", 6), ("val", 2)):
        for name in ("images", "labelTxt"):
            (root / split / name).mkdir(parents=True)
        for number in range(count):
            centres = range(40, 384, 75)
            boxes = rng.permutation(
                [(x, y, 46, 18, rng.uniform(-2, 2)) for x in centres for y in centres]
            )
            pixels = paint(384, 384, boxes[:10], boxes[10:20], seed=number)
            Image.fromarray(pixels).save(root / split / "images" / f"{number}.png")
            lines = [
                f"{' '.join(map(str, outline.ravel()))} {'kayak' if i < 10 else 'tent'} 0\n"
                for i, outline in enumerate(corners(boxes[:20]))
            ]
            (root / split / "labelTxt" / f"{number}.txt").write_text("".join(lines))
    return root


@pytest.fixture
def image(data):
    return data / "val" / "images" / "0.png"


def test_an_interrupted_run_resumes_into_a_model_that_serves(data, image, tmp_path):
    model = tmp_path / "camp"
    train = ["train", "--data", data, "-o", model]
    first = subprocess.Popen(
        [
            SKEWBOX,
            *train,
            "--init",
            "bundled",
            "--only-data-classes",
            "--epochs",
            "40",
            "--batch-size",
            "2",
        ]
    )
    wait_until((model / "checkpoint.pt").exists)
    first.kill()
    first.wait()
    assert_fails(skewbox(*train), "add --resume")
    changed = shutil.copytree(data, tmp_path / "changed")
    (changed / "train" / "labelTxt" / "0.txt").write_text("")
    assert_fails(skewbox("train", "--data", changed, "-o", model, "--resume"), "has changed")

    resumed = skewbox(*train, "--resume")
    assert resumed.returncode == 0, resumed.stderr
    card = read_card(model)
    assert (card.name, card.classes) == ("camp", ("kayak", "tent"))
    assert card.training_objects == {"kayak": 60, "tent": 60}
    assert card.licence == read_card(BUNDLED_MODEL).licence
    assert card.accuracy.map50 > 90
    reports = {"predictions.jpg", "precision-recall.svg", "tensorboard"}
    assert {path.name for path in model.iterdir()} == reports | {p.name for p in files_of(model)}
    scored = json.loads(skewbox("eval", "--data", data, "--model", model, "--json").stdout)
    on_card = card.int8_accuracy if scored["precision"] == "int8" else card.accuracy
    assert scored.items() > on_card.model_dump().items()
    assert (card.int8_accuracy is not None) == ("avx2" in cpu_features())
    assert scored["map50_voc07"] > 85
    assert 30 < scored["map50_95"] < scored["map50"]
    counts = json.loads(skewbox("detect", image, "--model", model).stdout)["metadata"]["counts"]
    assert counts == pytest.approx({"kayak": 10, "tent": 10}, abs=2)
    assert_fails(skewbox(*train), "already holds a model")


def test_validation_images_are_never_trained_on(data, tmp_path):
    result = skewbox(
        "train", "--data", data / "train", "--val", data / "train", "-o", tmp_path / "m"
    )
    assert_fails(result, "both the training and the validation")


def test_export_repairs_a_damaged_graph_and_torch_gives_the_same_boxes(image, tmp_path):
    model = shutil.copytree(BUNDLED_MODEL, tmp_path / "model")
    (model / "trunk.onnx").write_bytes(b"damaged")
    assert_fails(skewbox("detect", image, "--model", model), "skewbox export")
    (model / "trunk.int8.onnx").write_bytes(b"")
    assert skewbox("export", model).returncode == 0
    exported, reference = (
        json.loads(
            skewbox(
                "detect", image, "--model", model, "--min-score", 0.1, "--backend", backend
            ).stdout
        )
        for backend in ("onnxruntime", "torch")
    )
    assert reference["metadata"]["backend"] == "torch"
    assert exported["metadata"]["counts"] == reference["metadata"]["counts"] != {}
    assert matched_share(feature_boxes(reference), feature_boxes(exported), 0.99) == 1


def test_one_bad_image_does_not_stop_the_others(image, tmp_path):
    (tmp_path / "notes.tif").write_text("not an image")
    result = skewbox("detect", tmp_path / "notes.tif", image, "-o", tmp_path / "out")
    assert result.returncode == 1
    assert "notes.tif is not a GeoTIFF" in result.stderr
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["0.geojson"]
    assert json.loads((tmp_path / "out" / "0.geojson").read_text())["metadata"]["width"] == 384


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("detect missing.tif", "missing.tif is not a file"),
        ("detect a.tif b.tif", "add -o FOLDER"),
        ("detect x.tif X.tif -o out", "would be written to"),
        ("detect a.tif -o a.tif", "name a .geojson file"),
        ("detect a.tif --classes boat", "no class 'boat'"),
        ("detect a.tif --min-score 2", "min_score"),
        ("detect a.tif --backend abacus", "backend abacus"),
        ("detect a.tif --precision int4", "precision int4"),
        ("detect a.tif --model nowhere", "no card.json"),
        ("eval --data nowhere", "images/ and labelTxt/"),
        ("eval --data nowhere --curves a.png", ".svg"),
        ("train --data nowhere -o m --crop-size 100", "multiple of 32"),
        ("train -o m", "give --data"),
        ("train --data a --data b --weight 1 -o m", "one --weight"),
        ("train --recipe r.yaml --steps 3 -o m", "--steps cannot be given with --recipe"),
        ("train --recipe r.yaml -o m", "r.yaml is not a file"),
        ("serve --host 0.0.0.0", "SKEWBOX_API_KEY"),
        ("serve --port 99999", "port"),
    ],
)
def test_a_failure_is_one_line_that_names_the_cause(arguments, cause, tmp_path):
    result = skewbox(*arguments.split(), SKEWBOX_DATA_DIR=str(tmp_path))
    assert_fails(result, cause)
    assert len(result.stderr.splitlines()) == 1
