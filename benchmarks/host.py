"""What the host can feed a GPU: the whole pipeline round a model that takes no time.

    python benchmarks/host.py DOTA_FOLDER/images [--side 12288] [--forms plain 16-bit ...]

Each scene is read, tiled, merged, located and written as GeoJSON.
"""

import argparse
import functools
import tempfile
import time
from pathlib import Path

import numpy as np
from affine import Affine
from scenes import mosaic

from harness.ground import PLACES
from harness.painted import write_raster
from skewbox.export.runtimes.base import TileResult
from skewbox.model.store.card import BUNDLED_MODEL, read_card
from skewbox.model.structures.detections import Detections
from skewbox.service.inference.batcher import Batcher
from skewbox.service.inference.options import DetectOptions
from skewbox.service.inference.pipeline import detect
from skewbox.service.io.sources import Source
from skewbox.service.writers import write_result

LOCATED = dict(zip(("crs", "transform"), PLACES["utm"], strict=True))
TILED = {"tiled": True, **LOCATED}
FORMS = {
    "plain": (np.asarray, LOCATED),
    "tiled": (np.asarray, TILED),
    "deflate": (np.asarray, {"compress": "deflate", "zlevel": 1, **TILED}),
    "jpeg-tiff": (np.asarray, {"compress": "jpeg", "photometric": "ycbcr", **TILED}),
    "nodata": (np.asarray, {"nodata": 0, **TILED}),
    "alpha": (lambda rgb: np.dstack([rgb, rgb[..., 0] | 255]), TILED),
    "grey": (lambda rgb: rgb[..., 1:2], TILED),
    "16-bit": (lambda rgb: rgb * np.uint16(16), TILED),
    "float": (lambda rgb: rgb / np.float32(255), TILED),
    "3-cm": (np.asarray, {**TILED, "transform": LOCATED["transform"] @ Affine.scale(0.1)}),
    "jpeg": (np.asarray, {"driver": "JPEG"}),
    "png": (np.asarray, {"driver": "PNG", "zlevel": 1}),
}


class Instant:
    """Reports a car every `pitch` pixels of each tile, or nothing."""

    backend, precision, warnings, streams, batch_size = "instant", "fp32", (), 1, 1

    def __init__(self, pitch=None):
        self.card, self._pitch = read_card(BUNDLED_MODEL), pitch
        self._found = functools.cache(self._cars)

    def detect(self, tiles):
        return [self._found(*tiles.shape[1:3])] * len(tiles)

    def _cars(self, height, width):
        if self._pitch is None:
            return TileResult(Detections.join([]), crowded=False)
        y, x = np.mgrid[: height : self._pitch, : width : self._pitch].reshape(2, -1)
        boxes = np.column_stack([x, y, np.full((len(x), 3), (14, 7, 0.4))])
        scores = np.random.default_rng(0).uniform(0.6, 1, len(x))
        return TileResult(Detections(boxes, scores, np.full(len(x), 4)), crowded=False)


def measure(path, runtime):
    """The best of three: seconds, CPU-seconds and objects."""
    runs = []
    with Batcher(runtime) as batcher:
        for _ in range(3):
            started = time.perf_counter(), time.process_time()
            answer = detect(Source(path, path.name), batcher, DetectOptions())
            sum(map(len, write_result(answer, "geojson")))
            runs.append((time.perf_counter() - started[0], time.process_time() - started[1]))
    return *min(runs), len(answer.detections)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tiles", type=Path, help="a folder of square images of one size")
    parser.add_argument("--side", type=int, default=12_288)
    parser.add_argument("--forms", nargs="+", choices=FORMS, default=list(FORMS))
    arguments = parser.parse_args()
    pixels, megapixels = mosaic(arguments.tiles, arguments.side), arguments.side**2 / 1e6
    print("| File | Megapixels/s | A core | Cores busy |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "scene")
        for name in arguments.forms:
            convert, profile = FORMS[name]
            seconds, cpu, _ = measure(write_raster(path, convert(pixels), **profile), Instant())
            rates = f"{megapixels / seconds:,.0f} | {megapixels / cpu:,.0f}"
            print(f"| {name} | {rates} | {cpu / seconds:.1f} |", flush=True)
            path.unlink()
        seconds, cpu, count = measure(write_raster(path, pixels, **TILED), Instant(pitch=24))
    print(f"\n{count:,} objects: {count / seconds:,.0f} a second, {count / cpu:,.0f} a CPU-second")


if __name__ == "__main__":
    main()
