"""Importing MMRotate's checkpoints. The expected detections are the real MMRotate's."""

import json
import runpy
from collections import Counter, defaultdict

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from harness.processes import skewbox
from skewbox.export.selection import load_runtime
from skewbox.model.config import PRESETS
from skewbox.model.data.samples import DOTA_CLASSES
from skewbox.model.errors import ModelError
from skewbox.model.store.card import WEIGHTS_FILE, read_card
from skewbox.model.store.importers import ImportOptions
from skewbox.model.store.importers.files import read_checkpoint
from skewbox.model.store.importers.mmrotate import Conventions, import_mmrotate, read_conventions
from skewbox.model.structures.iou import iou_matrix

pytestmark = pytest.mark.slow

HEAD = "roi_head.bbox_head"
STATISTICS = "mean=[123.675, 116.28, 103.53], std=[58.395, 57.12, 57.375]"
NETWORK = """
    backbone=dict(depth=50, style='pytorch'), neck=dict(num_outs=5),
    rpn_head=dict(
        anchor_generator=dict(scales=[8], ratios=[0.5, 1.0, 2.0], strides=[4, 8, 16, 32, 64]),
        bbox_coder=dict(ANGLE='le90', target_stds=[1.0, 1.0, 1.0, 1.0, 0.5, 0.5])),
    roi_head=dict(
        bbox_roi_extractor=dict(
            roi_layer=dict(sample_num=2, clockwise=True), featmap_strides=[4, 8, 16, 32]),
        bbox_head=dict(bbox_coder=dict(
            ANGLE='le90', proj_xy=True, norm_factor=None,
            target_means=(0, 0, 0, 0, 0), target_stds=(0.1, 0.1, 0.2, 0.2, 0.1))))
"""
CONFIG_0 = f"""model = dict({NETWORK.replace("ANGLE", "angle_range")})
data = dict(train=dict(pipeline=[dict(type='Normalize', {STATISTICS}, to_rgb=True)]))
gpu_ids = range(0, 1)"""
CONFIG_1 = f"""model = dict(data_preprocessor=dict({STATISTICS}, bgr_to_rgb=True),
{NETWORK.replace("ANGLE", "angle_version")})"""


@pytest.fixture(scope="module")
def reference(real_data):
    folder = real_data.parent / "reference"
    if not folder.is_dir():
        pytest.skip("needs MMRotate's results in a folder named reference beside the test data")
    return folder


@pytest.fixture(scope="module")
def weights(reference):
    return runpy.run_path(reference / "seeded_checkpoint.py")["state_dict"](1)


@pytest.fixture(scope="module")
def imported(weights, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mmrotate")
    torch.save({"state_dict": weights}, folder / "seeded.pth")
    done = skewbox("import", folder / "seeded.pth", "-o", folder / "model")
    assert done.returncode == 0, done.stderr
    return folder / "model"


@pytest.fixture
def convert(tmp_path):
    def run(content, **choices):
        torch.save(content, tmp_path / "a.pth")
        detector = import_mmrotate(tmp_path / "a.pth", tmp_path, ImportOptions(name="a", **choices))
        return detector.state_dict(), read_card(tmp_path)

    return run


@pytest.fixture(scope="module")
def tiles(real_data):
    return np.array(Image.open(real_data / "scenes/P0706.png"))[None, :1024, :1024].copy()


@pytest.mark.parametrize("backend", ["onnxruntime", "torch"])
def test_an_imported_checkpoint_gives_mmrotates_detections(imported, reference, tiles, backend):
    runtime = load_runtime(imported, imported, backend, "fp32")
    found = runtime.detect(tiles)[0].detections
    expected = json.loads((reference / "mmrotate_expected.json").read_text())["detections"]
    boxes, scores, labels = np.split(np.array(expected), [5, 6], axis=1)
    same = (iou_matrix(boxes, found.boxes) >= 0.95) & (labels == found.labels)
    same &= abs(scores - found.scores) <= 0.01
    assert same.any(axis=1).mean() >= 0.95
    assert same.any(axis=0).mean() >= 0.95
    assert runtime.card.classes == DOTA_CLASSES


def test_a_lone_tile_gives_what_it_gives_among_others(imported, tiles, monkeypatch):
    runtime, found = load_runtime(imported, imported, "onnxruntime", "fp32"), []
    for threads in (1, 3):
        monkeypatch.setattr(runtime._sessions, "threads", lambda count=threads: count)
        found.append(runtime.detect(tiles[:, :256, :384].copy())[0].detections)
    assert len(found[0]) > 10
    assert np.array_equal(found[0].boxes, found[1].boxes)
    assert np.array_equal(found[0].scores, found[1].scores)


def test_the_same_network_in_other_conventions_imports_the_same(weights, imported, convert):
    """It takes blue first, scales and shifts its deltas, and was saved from several GPUs."""
    config = CONFIG_1.replace("bgr_to_rgb=True", "bgr_to_rgb=False")
    config = config.replace(
        STATISTICS, "mean=[103.53, 116.28, 123.675], std=[57.375, 57.12, 58.395]"
    )
    config = config.replace("1.0, 1.0, 1.0, 1.0, 0.5, 0.5", "2, 2, 2, 2, 1, 1")
    config = config.replace("means=(0, 0, 0, 0, 0)", "means=(0.1, 0, 0, 0, 0)")
    changed = weights | {name: value / 2 for name, value in weights.items() if "rpn_reg" in name}
    changed["backbone.conv1.weight"] = weights["backbone.conv1.weight"].flip(1)
    changed[f"{HEAD}.fc_reg.bias"] = weights[f"{HEAD}.fc_reg.bias"] - torch.eye(5)[0]
    state, card = convert(
        {
            "state_dict": {f"module.{name}": value for name, value in changed.items()},
            "meta": {"cfg": config, "dataset_meta": {"classes": ("ship", "Kühlschiff")}},
        }
    )
    torch.testing.assert_close(dict(state), load_file(imported / WEIGHTS_FILE))
    assert card.network == PRESETS["orcnn-r50"]
    assert card.classes[:3] == ("ship", "Kühlschiff", "unused-2")


def test_any_number_of_classes_imports_once_they_have_names(weights, convert):
    two = weights | {name: value[-3:] for name, value in weights.items() if "fc_cls" in name}
    with pytest.raises(ModelError, match=r"2 classes.*--classes"):
        convert(two)
    meta = {"CLASSES": ("a", "b"), "config": CONFIG_0}
    assert convert({"state_dict": two, "meta": meta})[1].classes == ("a", "b")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({f"{HEAD}.fc_reg.bias": torch.zeros(75)}, "reg_class_agnostic"),
        ({"rpn_head.rpn_reg.bias": torch.zeros(12)}, "midpoint"),
        ({"backbone.layer3.6.conv1.weight": torch.zeros(1)}, r"layer3\.6"),
        ({"backbone.bn1.bias": torch.full([64], torch.nan)}, "NaN"),
        ({"neck.fpn_convs.0.conv.bias": None}, "nothing for pyramid"),
    ],
)
def test_another_network_is_refused_by_name(weights, convert, change, message):
    hollow = {name: torch.zeros(()).expand(value.shape) for name, value in weights.items()}
    with pytest.raises(ModelError, match=message):
        convert(hollow | change)


@pytest.mark.parametrize("config", [CONFIG_0, CONFIG_1], ids=["0.x", "1.x"])
def test_a_config_is_followed_or_refused(config):
    assert read_conventions(config) == Conventions()
    assert read_conventions(config.replace("to_rgb=True", "to_rgb=False")).blue_first
    assert read_conventions(config.replace("[8]", "[4]")).detector.anchor_scale == 4
    for old, new, named in [
        ("le90", "le135", "angle convention = 'le135'"),
        ("pytorch", "caffe", "style"),
        ("clockwise=True", "clockwise=False", "clockwise"),
        (", clockwise=True", "", "clockwise"),
        ("proj_xy=True,", "", "proj_xy"),
        ("norm_factor=None", "norm_factor=2", "norm_factor"),
        ("[8]", "[4, 8]", "scales"),
        ("32, 64]", "32, 128]", "strides"),
        ("model =", "model = =", "stored config"),
    ]:
        with pytest.raises(ModelError, match=named):
            read_conventions(config.replace(old, new))


class History:
    """Like mmengine's logs, it holds arrays and methods."""

    def __init__(self):
        self.values, self.methods = np.arange(3.0), {"reduce": History.__init__}


class Writes:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize("zipped", [True, False])
def test_a_training_checkpoint_is_read_without_running_its_code(tmp_path, zipped):
    path = tmp_path / "epoch_12.pth"
    content = {
        "state_dict": {"weight": torch.arange(3.0)},
        "meta": {"seed": np.int64(3), "CLASSES": ("ship",)},
        "message_hub": {"loss": History(), "other": Writes(tmp_path / "ran")},
        "optimizer": defaultdict(dict, state={0: torch.ones(1)}),
        "param_schedulers": [{"milestones": Counter([8, 11])}],
    }
    torch.save(content, path, _use_new_zipfile_serialization=zipped)
    read = read_checkpoint(path)
    assert read["state_dict"]["weight"].tolist() == [0, 1, 2]
    assert read["meta"]["CLASSES"] == ("ship",)
    assert list(tmp_path.iterdir()) == [path]
    whole = path.read_bytes()
    for length in (20, len(whole) // 2, len(whole) - 5):
        path.write_bytes(whole[:length])
        with pytest.raises(ModelError, match="cut short"):
            read_checkpoint(path)


@pytest.mark.parametrize("content", [[1], {"state_dict": None}, {"fc.weight": torch.ones(1)}])
def test_a_checkpoint_of_something_else_is_refused(convert, content):
    with pytest.raises(ModelError, match="not an MMRotate Oriented R-CNN"):
        convert(content)
