"""Times whole scenes through a real server, from the upload's first byte to the answer's last.

    python benchmarks/scenes.py --tiles DOTA_FOLDER/images [--side 4096]
    python benchmarks/scenes.py scene.tif ...

With --tiles, the scene is a mosaic of those images, saved in several formats, and also one each of
the 16 with the fewest and the most objects. Needs Linux and curl.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from harness.ground import PLACES
from harness.painted import write_raster
from harness.processes import serving


def by_objects(folder):
    """The images of a DOTA folder, the emptiest first."""
    labels = folder.parent / "labelTxt"
    return sorted(
        sorted(folder.iterdir()),
        key=lambda path: len((labels / f"{path.stem}.txt").read_bytes().splitlines()),
    )


def mosaic(folder, side, paths=None):
    """Equal square images, drawn with a fixed seed and laid edge to edge."""
    paths = paths or sorted(folder.iterdir())
    count = -(-side // Image.open(paths[0]).width)
    chosen = np.resize(np.random.default_rng(0).permutation(len(paths)), (count, count))
    rows = [np.hstack([Image.open(paths[i]).convert("RGB") for i in row]) for row in chosen]
    return np.vstack(rows)[:side, :side]


def saved_forms(tiles, side, folder):
    pixels, ranked = mosaic(tiles, side), by_objects(tiles)
    located = dict(zip(("crs", "transform"), PLACES["utm"], strict=True))
    yield write_raster(folder / "plain.tif", pixels, **located)
    yield write_raster(folder / "deflate.tif", pixels, tiled=True, compress="deflate", **located)
    yield write_raster(folder / "16-bit.tif", pixels.astype(np.uint16) * 16, tiled=True, **located)
    for name in ("picture.jpg", "picture.png"):
        Image.fromarray(pixels).save(folder / name, quality=90, compress_level=1)
        yield folder / name
    yield write_raster(folder / "emptiest.tif", mosaic(tiles, side, ranked[:16]), **located)
    yield write_raster(folder / "densest.tif", mosaic(tiles, side, ranked[-16:]), **located)


def post(server, path):
    """With curl, as users do. A Python client would take a tenth of the two cores' time."""
    form, address = f'image=@"{path}"', f"127.0.0.1:{server.port}/detect"
    command = ["curl", "--silent", "--fail-with-body", "--noproxy", "*", "-F", form, address]
    return subprocess.run(command, capture_output=True, check=True).stdout


def measure(path, folder, repeats, server_options):
    """One line of figures, from a new server so that its peak memory is this scene's."""
    with serving(folder, *server_options) as server:
        seconds = []
        for _ in range(1 + repeats):
            started = time.perf_counter()
            response = post(server, path)
            seconds.append(time.perf_counter() - started)
        answer = json.loads(response)
        status = Path(f"/proc/{server.process.pid}/status").read_text()
    peak = int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024 / 1e6
    metadata, median = answer["metadata"], statistics.median(seconds[1:])
    megapixels = metadata["width"] * metadata["height"] / 1e6
    return (
        f"| {path.name} | {metadata['tiles']} | {len(answer['features']):,} | {seconds[0]:.2f} "
        f"| {median:.2f} | {megapixels / median:.1f} | {peak:.0f} |"
    )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("scenes", nargs="*", type=Path)
    parser.add_argument("--tiles", type=Path, help="a folder of square images of one size")
    parser.add_argument("--side", type=int, default=4096)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--backend", default="auto")
    arguments = parser.parse_args()
    if not (arguments.scenes or arguments.tiles):
        parser.error("name a scene, or give --tiles")

    print(f"{len(os.sched_getaffinity(0))} cores, backend {arguments.backend}\n")
    print("| Scene | Tiles | Objects | First, s | Median, s | Megapixels/s | Peak MB |")
    print("|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        folder, scenes = Path(scratch), arguments.scenes
        if arguments.tiles:
            scenes += saved_forms(arguments.tiles, arguments.side, folder)
        os.sync()
        for path in scenes:
            print(
                measure(path, folder, arguments.repeats, ["--backend", arguments.backend]),
                flush=True,
            )


if __name__ == "__main__":
    main()
