"""Choosing a backend. Trials run in real processes; only the GPU's presence is pretended."""

import shutil
import sys
from dataclasses import replace

import pytest

from harness.painted import paint, search, write_raster
from harness.processes import skewbox
from skewbox.export import hardware, validation
from skewbox.export.backends import BACKENDS, BackendSpec
from skewbox.export.selection import choose_precision, load_runtime
from skewbox.model.errors import BackendError
from skewbox.model.host import cpu_features
from skewbox.model.store.card import BUNDLED_MODEL, Accuracy, read_card, write_card
from skewbox.service.inference.batcher import Batcher
from support.paths import SUPPORT

pytestmark = pytest.mark.slow

without_gpu = pytest.mark.skipif(
    hardware.gpu_identity() is not None, reason="needs a machine with no GPU"
)


@pytest.fixture
def pretend_gpu(monkeypatch):
    monkeypatch.setattr(hardware, "gpu_identity", lambda: "a pretend GPU")


@without_gpu
def test_auto_survives_a_crashing_build_and_says_what_failed(
    pretend_gpu, monkeypatch, tmp_path, caplog
):
    """TensorRT-RTX aborts on a plugin, and without a GPU nothing else can start."""
    pytest.importorskip("tensorrt_rtx")
    rtx = str(SUPPORT / "rtx")
    monkeypatch.setenv("PYTHONPATH", rtx)
    monkeypatch.delitem(sys.modules, "tensorrt", raising=False)
    monkeypatch.syspath_prepend(rtx)
    runtime = load_runtime(BUNDLED_MODEL, tmp_path / "cache", precision="fp32")

    assert runtime.backend == "onnxruntime"
    crashed, stock, cuda, provider = runtime.warnings
    assert "tensorrt fp32 failed: its process crashed" in crashed
    assert "tensorrt fp32 without plugins failed" in stock
    assert "since cuda fp32 failed" in cuda
    assert "CUDA provider did not start" in provider
    assert set(runtime.warnings) <= set(caplog.messages)
    assert not list(tmp_path.rglob("*.plan"))
    with Batcher(runtime) as batcher:
        answer = search(batcher, write_raster(tmp_path / "a.tif", paint(99, 99)))
    assert answer["metadata"]["warnings"] == list(runtime.warnings)


@without_gpu
def test_a_named_backend_never_falls_back(pretend_gpu, tmp_path):
    pytest.importorskip("triton")
    with pytest.raises(BackendError, match="cuda fp16 failed"):
        load_runtime(BUNDLED_MODEL, tmp_path, "cuda", "fp16")


@without_gpu
def test_without_a_gpu_auto_takes_the_cpu_without_comment(tmp_path):
    runtime = load_runtime(BUNDLED_MODEL, tmp_path)
    assert (runtime.backend, runtime.warnings) == ("onnxruntime", ())
    assert runtime.precision == ("int8" if ("avx2" in cpu_features()) else "fp32")
    with pytest.raises(BackendError, match="no NVIDIA GPU"):
        load_runtime(BUNDLED_MODEL, tmp_path, "cuda")
    with pytest.raises(BackendError, match="only in fp32"):
        load_runtime(BUNDLED_MODEL, tmp_path, precision="fp16")


def test_a_passed_validation_is_remembered_and_a_hung_one_is_ended(monkeypatch, tmp_path):
    monkeypatch.setattr(hardware, "gpu_identity", lambda: "a pretend GPU")
    monkeypatch.setitem(BACKENDS, "onnxruntime", replace(BACKENDS["onnxruntime"], on_gpu=True))
    load_runtime(BUNDLED_MODEL, tmp_path / "first", "onnxruntime")
    monkeypatch.setattr(validation, "TIME_LIMIT_SECONDS", 0.01)
    assert load_runtime(BUNDLED_MODEL, tmp_path / "first", "onnxruntime").backend == "onnxruntime"
    with pytest.raises(BackendError, match="had not finished"):
        load_runtime(BUNDLED_MODEL, tmp_path / "second", "onnxruntime")


def test_the_cache_is_keyed_by_model_gpu_libraries_and_precision(monkeypatch, tmp_path):
    model = shutil.copytree(BUNDLED_MODEL, tmp_path / "model")

    def folder(precision="fp16", plugins=True):
        return BackendSpec(backend="tensorrt", precision=precision, plugins=plugins).cache_folder(
            tmp_path, model
        )

    folders = [folder(), folder("fp32"), folder(plugins=False)]
    write_card(read_card(model).model_copy(update={"min_score": 0.9}), model)
    assert folder() == folders[0]
    write_card(read_card(model).model_copy(update={"tile_sides": (512,)}), model)
    folders.append(folder())
    (model / "weights.safetensors").write_bytes(b"other weights")
    folders.append(folder())
    monkeypatch.setattr(hardware, "gpu_identity", lambda: "another GPU")
    folders.append(folder())
    monkeypatch.setattr("importlib.metadata.version", lambda name: "99")
    assert len({*folders, folder()}) == 7


@pytest.mark.parametrize(
    ("backend", "fp16_map", "expected"),
    [("cuda", 59.9, "fp16"), ("cuda", 59.0, "fp32"), ("cuda", None, "fp32"), ("torch", 60, "fp32")],
)
def test_half_precision_is_automatic_only_where_the_card_shows_it_is_cheap(
    backend, fp16_map, expected
):
    def accuracy(value):
        common = {"data": "val", "images": 1, "backend": "", "precision": "", "ap50": {}}
        return value and Accuracy(map50=value, common_map50=None, **common)

    changes = {"accuracy": accuracy(60), "fp16_accuracy": accuracy(fp16_map)}
    assert (
        choose_precision("auto", backend, read_card(BUNDLED_MODEL).model_copy(update=changes))
        == expected
    )


@without_gpu
def test_check_reports_every_backend(tmp_path):
    result = skewbox("check", SKEWBOX_DATA_DIR=str(tmp_path), COLUMNS="200")
    assert result.returncode == 0, result.stderr
    (int8,) = (line for line in result.stdout.splitlines() if "int8" in line)
    assert ("passed" if ("avx2" in cpu_features()) else "skipped") in int8
    rows = {line.split()[0]: line for line in result.stdout.splitlines() if line != int8}
    assert all("skipped" in rows[backend] for backend in ("tensorrt", "cuda"))
    for backend in ("onnxruntime", "torch"):
        *_, verdict, pyramid, head, speed = rows[backend].split()
        assert verdict == "passed"
        assert max(float(pyramid), float(head)) < 1e-4 < float(speed)
