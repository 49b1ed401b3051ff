"""Jobs as a client sees them, and a Dask cluster of real processes on loopback."""

import os
import socket
import subprocess
from contextlib import contextmanager

import numpy as np
from rasterio import Affine

from harness.painted import paint, write_raster
from harness.processes import SKEWBOX, wait_until


def located(left=0, top=0):
    """Half-metre pixels, with the corner this many pixels into a common grid."""
    transform = Affine(0.5, 0, 500_000 + left / 2, 0, -0.5, 5_700_000 - top / 2)
    return {"crs": "EPSG:32631", "transform": transform}


def busy_scene(path, width, height, seed=0, **profile):
    """Painted boxes, some of which the bundled model reports at a low `min_score`."""
    rng = np.random.default_rng(seed)
    boxes = [(x, y, 40, 16, rng.uniform(-2, 2)) for x in (70, 250) for y in (80, 260)]
    patch = paint(340, 340, boxes[:2], boxes[2:], seed)
    pixels = np.tile(patch, (height // 340 + 1, width // 340 + 1, 1))[:height, :width]
    return write_raster(path, pixels, tiled=True, **profile)


def submit(client, *inputs, **parameters):
    response = client.post("/jobs", json={"inputs": list(map(str, inputs))}, params=parameters)
    assert response.status_code == 202, response.text
    return response.headers["location"]


def upload(client, *paths, headers=None, **parameters):
    files = [("image", (path.name, path.read_bytes())) for path in paths]
    return client.post("/jobs", files=files, params=parameters, headers=headers)


def reaches(client, job, condition):
    """The job, once `condition` holds of it."""
    seen = []

    def holds():
        seen[:] = [client.get(job).raise_for_status().json()]
        return condition(seen[0])

    wait_until(holds)
    return seen[0]


def finished(client, job):
    return reaches(client, job, lambda shown: shown["finished"])


def objects(collection, image=None):
    """Without what only a job's results have, so that they compare with those of /detect."""
    return [
        (feature["geometry"], {k: v for k, v in feature["properties"].items() if k != "image"})
        for feature in collection["features"]
        if image in (None, feature["properties"].get("image"))
    ]


def results(client, job, **parameters):
    return client.get(f"{job}/results", params=parameters).raise_for_status().json()


@contextmanager
def running(log, *command, **environment):
    with log.open("a") as file:
        process = subprocess.Popen(
            list(map(str, command)),
            env=os.environ | {"SKEWBOX_DATA_DIR": str(log.parent)} | environment,
            cwd=log.parent,
            stdout=file,
            stderr=file,
        )
        try:
            yield process
        finally:
            process.terminate()
            process.wait(60)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def scheduler(folder, port, *options):
    return running(
        folder / "scheduler.log",
        SKEWBOX.with_name("dask"),
        *("scheduler", "--host", "127.0.0.1", "--port", port, *options),
        *("--no-dashboard", "--dashboard-address", "127.0.0.1:0"),
    )


@contextmanager
def worker(log, address, *options, **environment):
    with running(log, SKEWBOX, "worker", address, *options, **environment) as process:

        def has_joined():
            assert process.poll() is None, log.read_text()
            return "Working for" in log.read_text()

        wait_until(has_joined)
        yield process
