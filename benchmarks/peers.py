"""Times skewbox and its peers side by side, on the same real pixels, and prints a Markdown table.

    python -m venv peers
    peers/bin/pip install ultralytics==8.4.190 sahi==0.12.8 oriented-det==0.4.1 \\
        onnx onnxslim onnxruntime openvino
    python benchmarks/peers.py --tiles DOTA_FOLDER/images --peers peers [--rows chip ...]

The scene is a mosaic of those images. The peers have random weights, so they find nothing and have
nothing to merge. Their times run from the file to predictions in memory; ours for a scene run from
the upload to the last byte of GeoJSON. SKEWBOX_* variables apply to our side. Needs Linux and curl.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from functools import cache, cached_property, partial
from pathlib import Path

from scenes import mosaic, post

from harness.ground import PLACES
from harness.painted import write_raster
from harness.processes import serving, skewbox
from skewbox.service.cli.shared import chosen_runtime

SCENE, TILE, CHIP = 4096, 1024, 512
CHIP_REPEATS = 20


class Bench:
    def __init__(self, folder, arguments):
        self.folder, self.arguments = folder, arguments
        self.pixels = mosaic(arguments.tiles, SCENE)
        located = dict(zip(("crs", "transform"), PLACES["utm"], strict=True))
        shapes = {"scene": (SCENE,) * 2, "row": (TILE, SCENE), "tile": (TILE,) * 2}
        for name, (height, width) in (shapes | {"chip": (CHIP,) * 2}).items():
            write_raster(folder / f"{name}.tif", self.pixels[:height, :width], **located)
        self.peer, self.served = cache(self._peer), cache(self._served)

    def seconds(self, work, times=1):
        """The median, after two runs to warm up."""
        taken = []
        for _ in range(2 + times * self.arguments.repeats):
            started = time.perf_counter()
            work()
            taken.append(time.perf_counter() - started)
        return statistics.median(taken[2:])

    def _peer(self, name):
        script = Path(__file__).resolve().parent / "peer_side" / "run.py"
        python = self.arguments.peers.absolute() / "bin" / "python"
        command = [python, script, name, self.folder, str(self.arguments.repeats)]
        done = subprocess.run(command, cwd=self.folder, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{done.stdout}{done.stderr}\nThe peer {name} failed.")
        return json.loads((self.folder / f"{name}.json").read_text())

    def _served(self, image, *options, times=1):
        """Seconds through a new server, and what ran."""
        path = self.folder / image
        with serving(self.folder, *options) as server:
            send = partial(post, server, path)
            if times > 1:
                # Starting curl would take as long as a chip does.
                send = partial(server.client.post, "/detect", content=path.read_bytes())
            taken = self.seconds(send, times)
            answer = server.detect(path)
        ran = "{backend} {precision}, {tiles} tiles".format(**answer["metadata"])
        return taken, f"{ran}, {len(answer['features']):,} objects"

    @cached_property
    def r50(self):
        from harness.models import random_model

        if self.arguments.orcnn:
            return shutil.copytree(self.arguments.orcnn, self.folder / "r50")
        return random_model(self.folder / "r50", "orcnn-r50", exported=True)

    def in_runtime(self, model, side, times=1, precision=None):
        runtime = chosen_runtime(model, None, precision)
        tiles = self.pixels[None, :side, :side].copy()
        taken = self.seconds(lambda: runtime.detect(tiles), times)
        return taken, f"{runtime.backend} {runtime.precision}"


def scene_row(work, ours, name, peer, target):
    def speed(seconds):
        return f"{SCENE**2 / 1e6 / seconds:.1f} megapixels/s"

    theirs = f"{name}: {speed(peer['seconds'])} ({peer['settings']})"
    return work, f"{speed(ours[0])} ({ours[1]})", theirs, ratio(peer, ours), target


def ratio(peer, ours):
    return f"{peer['seconds'] / ours[0]:.2f}×"


def onnxruntime(bench):
    peer, ours = bench.peer("onnx"), bench.served("scene.tif")
    name = "YOLO26n-OBB + SAHI on ONNX Runtime"
    return scene_row(f"Bundled model, a {SCENE}² scene", ours, name, peer, "2×")


def openvino(bench):
    peer, ours = bench.peer("openvino"), bench.served("scene.tif")
    name = "YOLO26n-OBB + SAHI on OpenVINO"
    return scene_row(f"Bundled model, a {SCENE}² scene", ours, name, peer, "2×")


def orcnn(bench, precision="fp32"):
    peer, ours = bench.peer("oriented-det"), bench.in_runtime(str(bench.r50), TILE, 1, precision)
    theirs = f"oriented-det: {peer['seconds']:.2f} s ({peer['settings']})"
    work = f"`orcnn-r50`, one {TILE}² tile"
    return work, f"{ours[0]:.2f} s ({ours[1]})", theirs, ratio(peer, ours), "3×"


def orcnn_int8(bench):
    from skewbox.export.onnx.quantization import export_int8

    export_int8(bench.r50, [bench.pixels[-CHIP:, -CHIP:], bench.pixels[:CHIP, -CHIP:]])
    return orcnn(bench, "int8")


def yolo(bench):
    peer, model = bench.peer("onnx"), bench.folder / "yolo"
    if (imported := skewbox("import", peer["file"], "-o", model)).returncode:
        sys.exit(imported.stderr)
    ours = bench.served("scene.tif", "--model", model)
    return scene_row(f"The same YOLO ONNX file, a {SCENE}² scene", ours, "SAHI", peer, "1.3×")


def chip(bench):
    served, ran = bench.served("chip.tif", times=CHIP_REPEATS)
    alone, _ = bench.in_runtime(None, CHIP, CHIP_REPEATS)
    return (
        f"A {CHIP}² chip through HTTP",
        f"{1000 * served:.1f} ms ({ran})",
        f"Our runtime alone: {1000 * alone:.1f} ms",
        f"{1000 * (served - alone):+.1f} ms",
        "+10 ms at most",
    )


ROWS = {row.__name__: row for row in (onnxruntime, openvino, orcnn, orcnn_int8, yolo, chip)}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--tiles", type=Path, required=True, help="square images of one size")
    parser.add_argument("--peers", type=Path, help="the peers' virtual environment")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--orcnn", type=Path, help="an orcnn-r50 folder. Default: random weights")
    arguments = parser.parse_args()
    if arguments.peers is None and arguments.rows != ["chip"]:
        parser.error("every row but chip needs --peers")

    print(f"{len(os.sched_getaffinity(0))} cores\n")
    print("| Work | skewbox | Peer | Result | Target |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(Path(scratch), arguments)
        for name in arguments.rows:
            print(f"| {' | '.join(ROWS[name](bench))} |", flush=True)


if __name__ == "__main__":
    main()
