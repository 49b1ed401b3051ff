"""The int8 trunk, against the float32 one that it is made from."""

import shutil

import numpy as np
import pytest
import torch

from skewbox.export import hardware
from skewbox.export.onnx.integer_ops import Kernel, for_packed_pixels
from skewbox.export.onnx.quantization import export_int8
from skewbox.export.runtimes.onnx import OnnxCpuRuntime
from skewbox.export.selection import choose_precision, load_runtime
from skewbox.export.validation import compare, generated_tiles
from skewbox.model.errors import BackendError
from skewbox.model.host import cpu_features
from skewbox.model.store.card import BUNDLED_MODEL, CARD_FILE, read_card, write_card
from skewbox.service.workflows.calibrate import fit_and_score
from support.paths import FIXTURES

pytestmark = pytest.mark.slow

needs_avx2 = pytest.mark.skipif("avx2" not in cpu_features(), reason="needs a processor with AVX2")
OLD, NEW = frozenset({"avx2"}), frozenset({"avx2", "avxvnni"})


def convolve(maps, kernel):
    top, left, bottom, right = kernel.pads
    padded = torch.nn.functional.pad(maps.permute(0, 3, 1, 2), (left, right, top, bottom))
    weight, bias = torch.tensor(kernel.weight), torch.tensor(kernel.bias)
    return torch.conv2d(padded, weight, bias, kernel.strides).permute(0, 2, 3, 1)


@pytest.mark.parametrize("size", [3, 5, 7])
def test_a_packed_stem_is_the_same_convolution(size):
    rng = np.random.default_rng(size)
    stem = Kernel(
        rng.normal(size=(8, 3, size, size)), rng.normal(size=8), 1, (2, 2), (size // 2,) * 4
    )
    tiles = torch.tensor(rng.normal(size=(2, 32, 64, 3)))
    packed = convolve(tiles.reshape(2, 32, 16, 12), for_packed_pixels(stem))
    torch.testing.assert_close(packed.reshape(2, 16, 32, 8), convolve(tiles, stem))


@needs_avx2
def test_the_papers_network_agrees_with_float32(paper_model, tmp_path):
    folder = shutil.copytree(paper_model, tmp_path / "model")
    export_int8(folder, generated_tiles(4, 256, 256))
    tiles = generated_tiles(2, 256, 384)
    own, expected = (OnnxCpuRuntime(folder, p).run_trunk(tiles) for p in ("int8", "fp32"))
    assert np.std(own.pyramid - expected.pyramid) < 0.06 * np.std(expected.pyramid)
    np.testing.assert_allclose(own.scores, expected.scores[:, :, : own.scores.shape[2]], atol=0.05)


@needs_avx2
def test_the_bundled_trunk_passes_the_check_and_ignores_its_batch_mates():
    runtime = OnnxCpuRuntime(BUNDLED_MODEL, "int8")
    assert compare(runtime, OnnxCpuRuntime(BUNDLED_MODEL)).fault("int8") is None
    tiles = generated_tiles(2, 384, 512)
    tiles[1] //= 3
    for together, tile in zip(runtime.detect(tiles), tiles, strict=True):
        alone = runtime.detect(tile[None])[0]
        assert len(alone.detections)
        np.testing.assert_allclose(together.detections.boxes, alone.detections.boxes, atol=0.5)


@needs_avx2
def test_every_proposal_that_scores_is_given_and_a_cut_is_still_flagged(tmp_path):
    folder, tiles = shutil.copytree(BUNDLED_MODEL, tmp_path / "m"), generated_tiles(1, 512, 512)
    runtime, card = OnnxCpuRuntime(folder, "int8"), read_card(folder)
    scores, selection = runtime.run_trunk(tiles).scores, card.network.selection
    assert scores[..., -1].max() <= selection.min_proposal_score < scores[..., -3].max()
    assert not runtime.detect(tiles)[0].crowded

    few = selection.model_copy(update={"proposals_per_level": 5})
    detector = card.network.model_copy(update={"selection": few})
    write_card(card.model_copy(update={"detector": detector}), folder)
    export_int8(folder, tiles)
    assert OnnxCpuRuntime(folder, "int8").detect(tiles)[0].crowded


@needs_avx2
def test_one_step_fits_int8_and_records_both_scores(real_data, tmp_path):
    folder = shutil.copytree(BUNDLED_MODEL, tmp_path / "m", ignore=shutil.ignore_patterns("*int8*"))
    for kind, name in (("images", "P1888.png"), ("labelTxt", "P1888.txt")):
        (tmp_path / "data" / kind).mkdir(parents=True)
        shutil.copy(real_data / "scenes" / name, tmp_path / "data" / kind)
    card = fit_and_score(folder, tmp_path / "data", lambda done, total: None)
    assert (card.accuracy.images, card.int8_accuracy.images) == (1, 1)
    assert card.int8_accuracy.map50 > card.accuracy.map50 - 5 > 70
    assert not card.int8_needs_vnni


@pytest.mark.parametrize("seed", range(5))
def test_no_two_neighbouring_products_overflow_16_bits(seed):
    weight = np.random.default_rng(seed).uniform(-1, 1, (16, 12, 3, 3))
    integers, steps, _ = Kernel(weight, np.zeros(16), 1, (1, 1), (1,) * 4).rounded(np.zeros(12))
    pairs = integers.astype(int).reshape(16, 6, 2, 9)
    for sign in (1, -1):
        assert 30_000 < 255 * (sign * pairs).clip(0).sum(axis=2).max() < 2**15
    steps = steps[:, None, None, None]
    assert (np.abs(integers * steps - weight) <= 0.501 * steps).all()


def lowered(accuracy, losses):
    ap50 = {name: ap - losses.get(name, 0) for name, ap in accuracy.ap50.items()}
    return accuracy.model_copy(update={"ap50": ap50, "map50": np.mean(list(ap50.values()))})


@pytest.mark.parametrize(("name", "chosen"), [("roundabout", "int8"), ("ship", "fp32")])
def test_one_object_of_a_rare_class_does_not_decide_on_int8(monkeypatch, name, chosen):
    monkeypatch.setattr(hardware, "cpu_features", lambda: NEW)
    card = read_card(BUNDLED_MODEL)
    card = card.model_copy(update={"int8_accuracy": lowered(card.accuracy, {name: 12})})
    assert choose_precision("auto", "onnxruntime", card) == chosen


@pytest.mark.parametrize(
    ("features", "needs_vnni", "loss", "chosen"),
    [
        (OLD, False, 0.4, "int8"),
        (NEW, False, 0.6, "fp32"),
        (NEW, False, None, "fp32"),
        (NEW, True, 0.0, "int8"),
        (OLD, True, 0.0, "fp32"),
        (frozenset(), False, 0.0, "fp32"),
    ],
)
def test_auto_takes_int8_only_where_it_is_right_and_costs_little(
    tmp_path, monkeypatch, features, needs_vnni, loss, chosen
):
    monkeypatch.setattr(hardware, "cpu_features", lambda: features)
    folder, card = shutil.copytree(BUNDLED_MODEL, tmp_path / "m"), read_card(BUNDLED_MODEL)
    measured = None if loss is None else lowered(card.accuracy, dict.fromkeys(card.classes, loss))
    changes = {"int8_accuracy": measured, "int8_needs_vnni": needs_vnni}
    write_card(card.model_copy(update=changes), folder)
    assert load_runtime(folder, tmp_path, "onnxruntime").precision == chosen


def test_auto_does_not_take_int8_on_the_word_of_a_model_that_finds_nothing(monkeypatch):
    monkeypatch.setattr(hardware, "cpu_features", lambda: NEW)
    card = read_card(BUNDLED_MODEL)
    nothing = lowered(card.accuracy, card.accuracy.ap50)
    card = card.model_copy(update={"accuracy": nothing, "int8_accuracy": nothing})
    assert choose_precision("auto", "onnxruntime", card) == "fp32"


def test_an_int8_trunk_of_version_2_is_refused_where_it_could_overflow(tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "cpu_features", lambda: OLD)
    folder = shutil.copytree(BUNDLED_MODEL, tmp_path / "m")
    shutil.copy(FIXTURES / "card-version-2.json", folder / CARD_FILE)
    with pytest.raises(BackendError, match="no VNNI"):
        load_runtime(folder, tmp_path, "onnxruntime", "int8")
