"""The plugins and the engine builder on TensorRT-RTX, which can build engines but not run them."""

import importlib
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from harness.models import random_model
from skewbox.model.store.card import BUNDLED_MODEL
from support.paths import SUPPORT

pytestmark = pytest.mark.slow

trt = sys.modules["tensorrt"] = pytest.importorskip("tensorrt_rtx")
plugins = importlib.import_module("skewbox.export.tensorrt.plugins")
plugin_checks = importlib.import_module("harness.plugin_checks")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WITH_RTX = os.environ | {"PYTHONPATH": str(SUPPORT / "rtx")}
FLOAT, HALF, INT64 = trt.DataType.FLOAT, trt.DataType.HALF, trt.DataType.INT64

BUILD = """
import sys
from pathlib import Path
from skewbox.export.tensorrt.builder import build_engines
model, precision, engines = sys.argv[1:]
build_engines(Path(model), precision, Path(engines), Path(engines, "timing.cache"))
"""
PARSE_WITH_PLUGINS = """
import os, sys
import tensorrt as trt
from skewbox.export.tensorrt import LOGGER, plugins
create = plugins.Creator.create_plugin
def report(self, *arguments):
    plugin = create(self, *arguments)
    print(plugin.plugin_name, plugin.values, flush=True)
    # TensorRT-RTX cannot go on to use a plugin.
    os._exit(0)
plugins.Creator.create_plugin = report
plugins.register_plugins()
builder = trt.Builder(LOGGER)
network = builder.create_network()
trt.OnnxParser(network, LOGGER).parse_from_file(sys.argv[1])
"""


def run_python(script, *arguments):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    result = subprocess.run(command, env=WITH_RTX, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("check", plugin_checks.CHECKS, ids=lambda check: check.__name__)
def test_enqueue_matches_the_reference_after_serialisation(check):
    check(DEVICE)


@pytest.mark.parametrize(
    ("kind", "types", "supported"),
    [
        ("FftFilterPlugin", [FLOAT] * 4, True),
        ("FftFilterPlugin", [HALF] * 4, False),
        ("RotatedRoiAlignPlugin", [FLOAT, FLOAT, INT64, FLOAT], True),
        ("RotatedRoiAlignPlugin", [HALF, FLOAT, INT64, HALF], True),
        ("RotatedRoiAlignPlugin", [HALF, HALF, INT64, HALF], False),
        ("RotatedRoiAlignPlugin", [HALF, FLOAT, INT64, FLOAT], False),
    ],
)
def test_geometry_and_the_fft_take_only_float32(kind, types, supported):
    def accepts(layout):
        in_out = [trt.DynamicPluginTensorDesc() for _ in types]
        for tensor, own in zip(in_out, types, strict=True):
            tensor.desc.type, tensor.desc.format = own, layout
        return all(plugin.supports_format_combination(place, in_out, 3) for place in range(4))

    plugin = getattr(plugins, kind)({}, DEVICE)
    assert accepts(trt.TensorFormat.LINEAR) == supported
    assert not accepts(trt.TensorFormat.HWC)
    assert plugin.get_output_data_types(types[:3]) == types[:1]


def test_output_shapes(monkeypatch):
    # TensorRT's own shape expressions exist only during a build.
    monkeypatch.setattr(trt, "DimsExprs", list)
    builder = SimpleNamespace(constant=int)
    pool = plugins.RotatedRoiAlignPlugin({"size": 7}, DEVICE)
    assert pool.get_output_shapes([[2, 900, 32], [2, 60, 5], [2]], [], builder) == [[2, 60, 49, 32]]
    inputs = [[2, 8, 6, 10], [8, 2, 6, 6], [2, 8, 1, 1]]
    assert plugins.FftFilterPlugin({}, DEVICE).get_output_shapes(inputs, [], builder) == inputs[:1]


def test_the_parser_hands_each_exported_node_to_its_plugin():
    assert "FftFilter {}" in run_python(PARSE_WITH_PLUGINS, BUNDLED_MODEL / "trunk.onnx")
    grid = {
        "finest_stride": 4,
        "levels": 4,
        "size": 7,
        "samples": 1,
        "finest_size": 24.0,
        "pixel_shift": 0.0,
    }
    assert f"RotatedRoiAlign {grid}" in run_python(PARSE_WITH_PLUGINS, BUNDLED_MODEL / "head.onnx")


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("preset", ["nano", "ad3i-r50"])
def test_engines_build(preset, precision, tmp_path):
    model = BUNDLED_MODEL if preset == "nano" else random_model(tmp_path / "model", preset)
    engines = tmp_path / "engines"
    engines.mkdir()
    run_python(BUILD, model, precision, engines)
    assert {path.name for path in engines.iterdir()} == {"trunk.plan", "head.plan", "timing.cache"}
    # The engines hold the weights, in their own precision.
    weights = (model / "weights.safetensors").stat().st_size / (2 if precision == "fp16" else 1)
    assert sum(path.stat().st_size for path in engines.glob("*.plan")) > 0.9 * weights
