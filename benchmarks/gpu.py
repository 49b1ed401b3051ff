"""Checks the kernels, the plugins and the CUDA runtime against their references, then times them.

    python benchmarks/gpu.py

It runs from a checkout without installing it. It needs torch, triton, timm, safetensors, numba and
pydantic; and for the plugins, tensorrt or tensorrt-lean. `--rehearse` runs it small on the CPU.
"""

import argparse
import os
import sys
import tempfile
import traceback
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

ROOT = Path(__file__).resolve().parents[1]
sys.modules["skewbox"] = ModuleType("skewbox")
sys.modules["skewbox"].__path__ = [str(ROOT)]

# Tiles a second on an H100.
TARGETS = {"nano": 2000, "eupea-r50": 300, "ad3i-r50": 200}


def passes(name, check, *arguments):
    """One failure should not waste the rest of a GPU's time."""
    try:
        check(*arguments)
    except Exception:  # noqa: BLE001
        traceback.print_exc()
        print(f"FAILED  {name}", flush=True)
        return False
    print(f"passed  {name}", flush=True)
    return True


def kernel_and_plugin_checks():
    checks = list(import_module("harness.kernel_checks").CHECKS)
    library = next(filter(find_spec, ("tensorrt", "tensorrt_lean", "tensorrt_rtx")), None)
    if library is None:
        print("skipped the plugins: no TensorRT package is installed")
        return checks
    sys.modules["tensorrt"] = import_module(library)
    return checks + import_module("harness.plugin_checks").CHECKS


def plain_eager(model, device):
    """The detector as it was trained: float32, nothing folded, no graph, one thread."""
    from skewbox.export.runtimes.pytorch import TorchRuntime
    from skewbox.model.modeling.detector import Head, Trunk
    from skewbox.model.store.weights import load_detector

    runtime, detector = TorchRuntime(model, "fp32", device), load_detector(model).to(device)
    runtime.trunk, runtime.head, runtime.streams = Trunk(detector), Head(detector), 1
    return runtime


def check_and_time(preset, model, device):
    import torch

    from skewbox.export.runtimes.pytorch import CudaGraphRuntime, TorchRuntime
    from skewbox.export.validation import compare, generated_tiles, tiles_per_second

    side, seconds = (1024, 3) if device == "cuda" else (256, 0)
    torch.backends.cudnn.allow_tf32 = True
    eager = plain_eager(model, device)
    tiles = generated_tiles(eager.batch_size, side, side)
    baseline = tiles_per_second(eager, tiles, seconds)
    objects = len(eager.detect(tiles)[0].detections)
    print(f"{preset}, plain eager fp32: {baseline:,.0f} tiles/s, with {objects} boxes a tile")
    for precision in ("fp32", "fp16"):
        runtime = (CudaGraphRuntime if device == "cuda" else TorchRuntime)(model, precision)
        runtime.card = runtime.card.model_copy(update={"tile_sides": (side // 2, side)})
        differences = compare(runtime, TorchRuntime(model))
        speed = tiles_per_second(runtime, tiles, seconds)
        print(
            f"{preset}, {runtime.backend} {precision}: {speed:,.0f} tiles/s "
            f"(target {TARGETS[preset]:,}), {speed / baseline:.1f} times eager; {differences}"
        )
        if fault := differences.fault(precision):
            raise AssertionError(fault)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--presets", nargs="*", choices=TARGETS, default=list(TARGETS))
    arguments = parser.parse_args()
    device = "cpu" if arguments.rehearse else "cuda"
    os.environ["TRITON_INTERPRET"] = str(int(arguments.rehearse))

    from harness.models import random_model
    from skewbox.export.hardware import gpu_identity
    from skewbox.model.store.card import BUNDLED_MODEL

    if not (arguments.rehearse or gpu_identity()):
        sys.exit("no NVIDIA GPU was found; --rehearse runs on the CPU")
    print("A rehearsal: its timings mean nothing" if arguments.rehearse else gpu_identity())
    results = [passes(check.__name__, check, device) for check in kernel_and_plugin_checks()]
    with tempfile.TemporaryDirectory() as scratch:
        for preset in arguments.presets:
            model = (
                BUNDLED_MODEL if preset == "nano" else random_model(Path(scratch, preset), preset)
            )
            results.append(passes(preset, check_and_time, preset, model, device))
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
