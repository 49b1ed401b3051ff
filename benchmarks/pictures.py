"""What the page's picture and boxes cost, at a usual size and at ten times it.

    python benchmarks/pictures.py [tiles] [boxes]

It runs a real server, and for `boxes` Chromium without a GPU. Linux only.
"""

import os
import re
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import rasterio
import rasterio.shutil
from rasterio.windows import Window

from harness.browser import chromium, replace_boxes
from harness.jobs import finished, submit
from harness.processes import serving

SIDES = (4096, 12_952)
REPEATS = 8
_NEXT_FRAME = "new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))"


def write(folder, kind, side):
    """Blotches with a little noise. The GeoTIFF is tiled, with no compression or overviews."""
    random, path = np.random.default_rng(0), folder / "scene.tif"
    blotches = random.integers(20, 200, (3, 16, side // 16 + 1)).repeat(16, 1).repeat(16, 2)
    rows = blotches[..., :side] + random.integers(0, 8, (256, side))
    rows = rows.astype(np.uint8) if kind == "PNG" else (16 * rows).astype(np.uint16)
    with rasterio.open(path, "w", "GTiff", side, side, 3, dtype=rows.dtype, tiled=True) as file:
        for top in range(0, side, 256):
            part = rows[:, : side - top]
            file.write(part, window=Window(0, top, side, part.shape[1]))
    if kind != "PNG":
        return path
    rasterio.shutil.copy(path, folder / "scene.png", "PNG", zlevel=1)
    return folder / "scene.png"


def search_a_corner(server, path):
    job = submit(server.client, path, bbox="0,0,64,64", min_score=0.05)
    assert finished(server.client, job)["status"] == "successful"
    return job


def time_tiles(server, folder):
    process, get = Path(f"/proc/{server.process.pid}"), server.client.get

    def cpu_seconds():
        ticks = (process / "stat").read_text().split()[13:15]
        return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")

    def megabytes(name):
        return int(re.search(rf"{name}:\s*(\d+)", (process / "status").read_text())[1]) / 976.6

    def cpu_milliseconds(paths):
        started = cpu_seconds()
        for path in paths:
            get(path).raise_for_status()
        return 1000 * (cpu_seconds() - started) / len(paths)

    print(
        "| File | First tile, s | CPU, s | Then zoomed out, CPU ms | Half size | Full size ", end=""
    )
    print("| Added MB | Stored MB |\n" + "|---" * 8 + "|")
    for kind in ("16-bit GeoTIFF", "PNG"):
        for side in SIDES:
            job = search_a_corner(server, write(folder, kind, side))
            (process / "clear_refs").write_text("5")
            started, cpu, held = time.perf_counter(), cpu_seconds(), megabytes("VmRSS")
            while not (picture := get(f"{job}/inputs/0/picture").json())["ready"]:
                pass
            tiles = f"{job}/inputs/0/tiles"
            get(top := f"{tiles}/{picture['levels'] - 1}/0/0").raise_for_status()
            cells = [f"{time.perf_counter() - started:.1f}", f"{cpu_seconds() - cpu:.1f}"]
            places = [f"{column}/{row}" for row in range(4) for column in range(4)]
            for paths in ([top] * 64, *([f"{tiles}/{z}/{at}" for at in places] for z in (1, 0))):
                cells.append(f"{cpu_milliseconds(paths):.0f}")
            stored = sum(path.stat().st_size for path in server.data_dir.rglob("*.jpg"))
            cells += [f"{megabytes('VmHWM') - held:.0f}", f"{stored / 1e6:.0f}"]
            print(f"| {kind}, {side:,}² | {' | '.join(cells)} |", flush=True)
            server.client.delete(job)


def time_boxes(server, folder):
    job = search_a_corner(server, write(folder, "16-bit GeoTIFF", SIDES[1]))
    print("| Boxes | Zoom | A step of the slider, CPU ms | After a pan |\n|---|---|---|---|")
    with chromium() as browser:
        for count in (20_000, 200_000):
            replace_boxes(server, job, count)
            for zoom in (-4, -3, -2, 0):
                with browser.new_page(viewport={"width": 1440, "height": 900}) as page:
                    address = f"job={job.removeprefix('/jobs/')}&score=0&at=6476_6476_{zoom}"
                    page.goto(f"{server.client.base_url}/#{address}")
                    page.wait_for_selector(".leaflet-tile-loaded", timeout=120_000)
                    page.wait_for_timeout(1500)
                    slider, pan = time_keys(page, "#score", 0), time_keys(page, "#map", 500)
                print(f"| {count:,} | 1:{2**-zoom} | {slider:.0f} | {pan:.0f} |", flush=True)


def time_keys(page, target, settling_milliseconds):
    """The CPU time of the page's own thread, for a press of an arrow key."""
    session = page.context.new_cdp_session(page)
    session.send("Performance.enable", {"timeDomain": "threadTicks"})

    def busy():
        metrics = session.send("Performance.getMetrics")["metrics"]
        return next(metric["value"] for metric in metrics if metric["name"] == "TaskDuration")

    page.focus(target)
    started = busy()
    for press in range(REPEATS):
        page.keyboard.press(("ArrowRight", "ArrowLeft")[press % 2])
        page.wait_for_timeout(settling_milliseconds)
        page.evaluate(_NEXT_FRAME)
    return 1000 * (busy() - started) / REPEATS


def main():
    trials = {"tiles": time_tiles, "boxes": time_boxes}
    with (
        tempfile.TemporaryDirectory() as inputs,
        tempfile.TemporaryDirectory() as data,
        serving(Path(data), SKEWBOX_INPUT_ROOTS=inputs) as server,
    ):
        for name in sys.argv[1:] or trials:
            trials[name](server, Path(inputs))


if __name__ == "__main__":
    main()
