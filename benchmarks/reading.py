"""What it costs to read large files that are stored in whole rows, with no model running.

    python benchmarks/reading.py

Each file goes through the whole pipeline in a new process. Linux only.
"""

import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import rasterio
import rasterio.shutil
from rasterio.windows import Window

from harness.painted import PaintRuntime
from skewbox.export.runtimes.base import TileResult
from skewbox.model.structures.detections import Detections
from skewbox.service.core.limits import Supervisor, supervised
from skewbox.service.inference.batcher import Batcher
from skewbox.service.inference.options import DetectOptions
from skewbox.service.inference.pipeline import detect
from skewbox.service.io.sources import Source

FILES = [
    ("PNG", 4096, 4096),
    ("PNG", 16_384, 16_384),
    ("JPEG", 4096, 4096),
    ("JPEG", 16_384, 16_384),
    ("GTiff", 20_000, 20_000),
    ("GTiff", 60_000, 4096),
]


class Idle(PaintRuntime):
    def detect(self, tiles):
        return [TileResult(Detections.join([]), crowded=False)] * len(tiles)


class Meter(Supervisor):
    copied = 0

    def reserve(self, size):
        self.copied += max(size, 0)


def write(folder, driver, width, height):
    path = folder / "strips.tif"
    rows = np.resize(np.random.default_rng(0).integers(20, 200, 997, np.uint8), (3, 128, width))
    size = {"width": width, "height": height, "count": 3, "dtype": "uint8"}
    with rasterio.open(path, "w", compress="deflate", zlevel=1, **size) as file:
        for top in range(0, height, 128):
            part = rows[:, : height - top]
            file.write(part, window=Window(0, top, width, part.shape[1]))
    if driver == "GTiff":
        return path
    rasterio.shutil.copy(
        path, folder / driver, driver, **({"zlevel": 1} if driver == "PNG" else {})
    )
    return folder / driver


def measure(path):
    started, meter = time.process_time(), Meter()
    with Batcher(Idle()) as batcher, supervised(meter):
        detect(Source(path, path.name, scratch=path.parent), batcher, DetectOptions())
    peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]
    return time.process_time() - started, int(peak) * 1024 / 1e6, meter.copied


def main():
    print("| File | CPU, s | Peak MB | Times copied |\n|---|---|---|---|")
    for driver, width, height in FILES:
        with (
            tempfile.TemporaryDirectory() as folder,
            ProcessPoolExecutor(1, get_context("spawn")) as pool,
        ):
            path = write(Path(folder), driver, width, height)
            seconds, peak, copied = pool.submit(measure, path).result()
        times = copied / (3 * width * height)
        print(
            f"| {driver}, {width}×{height} | {seconds:.1f} | {peak:.0f} | {times:.2f} |", flush=True
        )


if __name__ == "__main__":
    main()
