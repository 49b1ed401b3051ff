"""Shows that jobs survive and what they cost, with real processes on loopback. Linux only.

    python benchmarks/jobs.py DOTA_FOLDER/images [kills] [workers] [small] [huge] [poison]

kills    kill -9 of the server at 20 random moments during one job
workers  two Dask workers, one killed midway; then the coordinator's cost a block
small    2,000 small images, against the runtime's own tile rate
huge     one huge scene, against /detect
poison   an input that kills the server, then one that kills workers (not run unless named)
"""

import argparse
import itertools
import os
import random
import shutil
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
import numpy as np
import psutil
import rasterio
from PIL import Image
from scenes import mosaic

from harness import jobs
from harness.jobs import finished, located, objects, reaches, results, submit
from harness.painted import write_raster
from harness.processes import serving, wait_until
from harness.remote import http_site
from skewbox.model.store.card import BUNDLED_MODEL, read_card
from skewbox.service.cli.shared import chosen_runtime
from skewbox.service.inference.batcher import Batcher
from skewbox.service.inference.options import DetectOptions
from skewbox.service.inference.plan import open_plan
from skewbox.service.io.sources import Source


def scene(folder, images, side):
    path = folder / f"{side}.tif"
    if not path.exists():
        write_raster(path, mosaic(images, side), tiled=True, **located())
    return path


def server_on(folder, **settings):
    return serving(folder, **{"SKEWBOX_INPUT_ROOTS": str(folder)} | settings)


def cpu_seconds(*processes):
    return sum(sum(psutil.Process(process.pid).cpu_times()[:2]) for process in processes)


def timed(server, *inputs):
    """The job, and its seconds from the request to the last byte of its results."""
    started, job = time.perf_counter(), submit(server.client, *inputs)
    for polls in itertools.count():
        if server.client.get(job, params={"limit": 0}).json()["finished"]:
            break
        time.sleep(min(0.02 + polls / 500, 0.1))
    server.client.get(f"{job}/results").raise_for_status()
    seconds = time.perf_counter() - started
    assert finished(server.client, job)["status"] == "successful"
    return job, seconds


def check(server, job, paths):
    assert finished(server.client, job)["status"] == "successful"
    expected = {path: objects(detect(server, path).json()) for path in set(paths)}
    found = objects(results(server.client, job))
    assert found == [one for path in paths for one in expected[path]]
    return f"the same {len(found):,} boxes as /detect, in the same order"


def detect(server, path):
    return server.client.post("/detect", params={"url": str(path)}).raise_for_status()


def kills(folder, images, arguments):
    large, small = scene(folder, images, 6144), scene(folder, images, 512)
    paths, chance, seen = [large, *[small] * 20] * 4, random.Random(arguments.seed), []
    for kill in range(20):
        with server_on(folder) as server:
            if not kill:
                job = submit(server.client, *paths)
            # On a fast machine, the job must still outlast the kills.
            moment = time.monotonic() + chance.uniform(0, 1.2)
            while (shown := server.client.get(job).json())["progress"] < 4 * (kill + 1):
                if time.monotonic() > moment:
                    break
                time.sleep(0.03)
            server.process.kill()
            assert not shown["finished"]
            seen.append(shown["progress"])
    with server_on(folder) as server:
        print(f"Killed at {seen} per cent: {check(server, job, paths)}")


@contextmanager
def cluster(folder, count, **settings):
    port = jobs.free_port()
    address = f"tcp://127.0.0.1:{port}"
    with ExitStack() as stack:
        scheduler = stack.enter_context(jobs.scheduler(folder, port))
        server = stack.enter_context(server_on(folder, SKEWBOX_SCHEDULER=address, **settings))
        logs = [folder / f"worker-{port}-{number}.log" for number in range(count)]
        yield server, scheduler, [stack.enter_context(jobs.worker(log, address)) for log in logs]


def workers(folder, images, arguments):
    large, small = scene(folder, images, 6144), scene(folder, images, 512)
    sparse = folder / "sparse.tif"
    profile = {"width": 60_000, "height": 60_000, "count": 3, "dtype": "uint8", "tiled": True}
    rasterio.open(sparse, "w", sparse_ok=True, **profile, **located()).close()
    with cluster(folder, 2) as (server, scheduler, (doomed, _)):
        paths = [large, large, *[small] * 20]
        job = submit(server.client, *paths)
        reaches(server.client, job, lambda job: job["inputs"][0]["progress"] > 30)
        doomed.kill()
        print(f"One of two workers killed midway: {check(server, job, paths)}")

        print("| Coordinator's CPU | Blocks | Tiles | Objects | Server, ms | Scheduler, ms |")
        for name, paths in (("empty", [sparse]), ("busy", [large] * 3), ("small", [small] * 200)):
            with open_plan(Source(paths[0], ""), read_card(BUNDLED_MODEL), DetectOptions()) as plan:
                blocks, tiles = len(paths) * len(plan.blocks), len(paths) * plan.tile_count
            before = np.array([cpu_seconds(server.process), cpu_seconds(scheduler)])
            job = submit(server.client, *paths)
            while not (shown := server.client.get(job, params={"limit": 0}).json())["finished"]:
                time.sleep(0.5)
            assert shown["status"] == "successful"
            own, dask = ([cpu_seconds(server.process), cpu_seconds(scheduler)] - before) / blocks
            count = sum(shown["counts"].values())
            print(
                f"| A block of {name} scenes | {blocks} | {tiles} | {count:,} "
                f"| {1000 * own:.2f} | {1000 * dask:.2f} |"
            )


def small(folder, images, arguments):
    (folder / "small").mkdir()
    paths = list(itertools.islice(itertools.cycle(sorted(images.iterdir())), arguments.count))
    for number, path in enumerate(paths):
        shutil.copy(path, folder / "small" / f"{number}{path.suffix}")
    tiles = [np.asarray(Image.open(path).convert("RGB")) for path in sorted(set(paths))]
    with Batcher(chosen_runtime(None, None, None)) as batcher:
        for some in (tiles[:16], tiles):
            started, cpu = time.perf_counter(), time.process_time()
            for future in [batcher.submit(tile) for tile in some]:
                future.result()
        own, own_cpu = len(tiles) / (time.perf_counter() - started), time.process_time() - cpu
    with server_on(folder) as server:
        timed(server, *sorted((folder / "small").iterdir())[:16])
        cpu = cpu_seconds(server.process)
        rate = len(paths) / timed(server, folder / "small")[1]
        cpu = cpu_seconds(server.process) - cpu
    print(
        f"{len(paths):,} images of {tiles[0].shape[1]}×{tiles[0].shape[0]}: {rate:.0f} a second, "
        f"{rate / own:.0%} of the runtime's {own:.0f}. CPU for each: {1000 * cpu / len(paths):.1f} "
        f"ms, against {1000 * own_cpu / len(tiles):.1f}"
    )


def huge(folder, images, arguments):
    path, chip = scene(folder, images, arguments.side), scene(folder, images, 512)

    def seconds_for(image):
        started = time.perf_counter()
        detect(server, image)
        return time.perf_counter() - started

    with server_on(folder) as server:
        detect(server, scene(folder, images, 2048))
        idle = statistics.median(seconds_for(chip) for _ in range(9))
        pairs = []
        for _ in range(2):
            cpu = [cpu_seconds(server.process)]
            direct = seconds_for(path)
            cpu.append(cpu_seconds(server.process))
            batch = timed(server, path)[1]
            pairs.append([direct, batch, *np.diff([*cpu, cpu_seconds(server.process)])])
        job = submit(server.client, path, path)
        reaches(server.client, job, lambda job: job["progress"])
        beside = statistics.median(seconds_for(chip) for _ in range(9))
    direct, batch, direct_cpu, batch_cpu = np.min(pairs, axis=0)
    print(
        f"{arguments.side}²: /detect {direct:.2f} s, a job {batch:.2f} s ({batch / direct - 1:+.0%}"
        f"; CPU {batch_cpu / direct_cpu - 1:+.0%}). /detect on 512² takes {1000 * idle:.0f} ms, "
        f"and {1000 * beside:.0f} ms beside a job"
    )


def poison(folder, images, arguments):
    """Asking for the file is what kills, so it is served over HTTP."""
    small, job, starts = scene(folder, images, 512), None, 0
    with http_site(folder) as site:
        site.handle_error = lambda *_: None
        settings = {"SKEWBOX_INPUT_ROOTS": f"{folder},{site.url}"}
        inputs = [small] * 5 + [f"{site.url}/{small.name}?poison"] + [small] * 5
        while not (folder / "done").exists():
            with server_on(folder, **settings) as server:
                starts, site.on_request = starts + 1, server.process.kill
                job = job or submit(server.client, *inputs)
                wait_until(lambda job=job: server.process.poll() or ended(server, job))
                if server.process.poll() is None:
                    report(f"After {starts} starts", finished(server.client, job))
                    (folder / "done").touch()

        site.on_request = lambda: None
        with cluster(folder, 1, **settings) as (server, _, (nanny,)):

            def kill_whoever_asks():
                for child in psutil.Process(nanny.pid).children():
                    if any(c.raddr[1:] == (site.server_port,) for c in child.net_connections()):
                        child.kill()

            site.on_request = kill_whoever_asks
            report("On a worker", finished(server.client, submit(server.client, *inputs)))


def ended(server, job):
    try:
        return server.client.get(job).json()["finished"]
    except httpx.TransportError:
        return False


def report(when, job):
    assert [one["index"] for one in job["inputs"] if one["error"]] == [5], job
    print(f"{when}, only the poison failed: {job['inputs'][5]['error']}")


def main():
    shows = {show.__name__: show for show in (kills, workers, small, huge, poison)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("images", type=Path, help="a folder of square images of one size")
    parser.add_argument("names", nargs="*", default=list(shows)[:4])
    parser.add_argument("--count", type=int, default=2000)
    parser.add_argument("--side", type=int, default=12288)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    print(f"{len(os.sched_getaffinity(0))} cores")
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.names:
            shutil.rmtree(Path(scratch, "jobs"), ignore_errors=True)
            shows[name](Path(scratch).resolve(), arguments.images, arguments)
            sys.stdout.flush()


if __name__ == "__main__":
    main()
