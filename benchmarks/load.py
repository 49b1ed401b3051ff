"""Many clients with mixed inputs at one real server: are all answers right, and does it leak?

    python benchmarks/load.py [--clients 32] [--seconds 120]

An answer is right if it equals the one that the idle server gave. Linux only.
"""

import argparse
import re
import statistics
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np

from harness.geometry import random_boxes
from harness.painted import paint, write_raster
from harness.processes import serving, wait_until
from harness.remote import http_site
from harness.sidecars import UTM, write_sidecars

MOST_GROWTH_MB = 100


def mixed_requests(folder, site):
    """By name, the status that each must get and httpx's arguments."""

    def picture(side, seed):
        return paint(side, side, random_boxes(seed, 30, side), seed=seed)

    def form(*paths):
        return {"files": [("image", (path.name, path.read_bytes())) for path in paths]}

    chip = write_raster(folder / "chip.tif", picture(250, 0), **UTM)
    deep = write_raster(folder / "deep.tif", picture(500, 1).astype(np.uint16) * 16, **UTM)
    scene = write_raster(folder / "scene.tif", picture(1800, 2), driver="COG", **UTM)
    png = write_raster(folder / "placed.png", picture(500, 3), driver="PNG")
    jpeg = write_raster(folder / "photo.jpg", picture(700, 4), driver="JPEG")
    return {
        "chip": (200, form(chip)),
        "16-bit body": (200, {"content": deep.read_bytes()}),
        "scene": (200, form(scene)),
        "PNG with a world file": (200, form(png, *write_sidecars(png, "world"))),
        "JPEG as CSV": (200, form(jpeg) | {"params": {"format": "csv"}}),
        "path": (200, {"params": {"url": str(deep)}}),
        "URL": (200, {"params": {"url": f"{site.url}/chip.tif"}}),
        "cut short": (422, {"content": chip.read_bytes()[:90_000]}),
        "not an image": (415, {"content": b"x,y\n1,2\n"}),
        "outside": (403, {"params": {"url": str(folder.parent / "other.tif")}}),
    }


def post(client, arguments):
    parameters = {"min_score": 0.05} | arguments.get("params", {})
    response = client.post("/detect", **arguments | {"params": parameters})
    varying = rb'"seconds":[\d.]+|"request_id":"\w+"'
    return response.status_code, re.sub(varying, b"", response.content)


def run_client(server, requests, expected, seed, until):
    """Each request's name, outcome and seconds. One time in twenty, it leaves mid-request."""
    random, outcomes = np.random.default_rng(seed), []
    with httpx.Client(base_url=server.client.base_url, timeout=600, trust_env=False) as client:
        while time.monotonic() < until:
            if random.random() < 0.05:
                body = requests["16-bit body"][1]["content"]
                server.start_upload(body[: random.choice([1000, len(body)])], len(body)).close()
            name, started = random.choice(list(requests)), time.monotonic()
            answer = post(client, requests[name][1])
            if answer[0] in (429, 503):
                outcome = "busy"
                time.sleep(0.2)
            else:
                outcome = "right" if answer == expected[name] else f"WRONG ({answer[0]})"
            outcomes.append((name, outcome, time.monotonic() - started))
    return outcomes


def sample(server):
    """Resident megabytes, and the seconds that /healthz takes."""
    started = time.monotonic()
    server.client.get("/healthz").raise_for_status()
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.search(r"VmRSS:\s*(\d+)", status)[1]) * 1024 / 1e6, time.monotonic() - started


def load(server, requests, clients, seconds):
    expected = {name: post(server.client, arguments) for name, (_, arguments) in requests.items()}
    assert all(expected[name][0] == status for name, (status, _) in requests.items())
    until, samples = time.monotonic() + seconds, []
    with ThreadPoolExecutor(clients) as pool:
        runs = [
            pool.submit(run_client, server, requests, expected, i, until) for i in range(clients)
        ]
        while time.monotonic() < until:
            samples.append(sample(server))
            time.sleep(0.25)
    return [outcome for run in runs for outcome in run.result()], np.array(samples)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--seconds", type=float, default=120)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "images")
        folder.mkdir()
        with (
            http_site(folder) as site,
            serving(Path(scratch), SKEWBOX_INPUT_ROOTS=f"{folder},{site.url}") as server,
        ):
            requests = mixed_requests(folder, site)
            outcomes, samples = load(server, requests, arguments.clients, arguments.seconds)
            wait_until(lambda: not server.temporary_files(), seconds=30)
            tracebacks = (server.data_dir / "log").read_text().count("Traceback")

    print("| Input | Answers | Median, s |\n|---|---|---|")
    for name in requests:
        own = [outcome for outcome in outcomes if outcome[0] == name]
        counts = ", ".join(f"{n} {kind}" for kind, n in Counter(o[1] for o in own).items())
        print(f"| {name} | {counts} | {statistics.median([o[2] for o in own] or [0]):.2f} |")
    quarters = [np.median(part) for part in np.array_split(samples[:, 0], 4)]
    print(f"\nMedian memory by quarter of the run: {', '.join(f'{q:.0f}' for q in quarters)} MB")
    print(f"Slowest /healthz: {samples[:, 1].max():.2f} s. Tracebacks in the log: {tracebacks}")
    print("No temporary files were left.")
    # The first half warms buffers and caches.
    grew = quarters[3] - quarters[2] > MOST_GROWTH_MB
    sys.exit(bool(grew or tracebacks or any(o[1].startswith("WRONG") for o in outcomes)))


if __name__ == "__main__":
    main()
