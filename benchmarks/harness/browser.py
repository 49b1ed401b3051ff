"""Real Chromium, kept off the network, and jobs with as many boxes as a test wants."""

import shutil
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from harness.results import made_up
from skewbox.service.jobs.database import Database, pack, unpack
from skewbox.service.jobs.execution import successful_input

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
_FLAGS = (
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)


@contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=CHROMIUM, args=_FLAGS) as browser,
    ):
        yield browser


def replace_boxes(server, job, count, classes=("ship", "plane")):
    """Stores random boxes, spread over the image, as the first input's answer."""
    with Database(server.data_dir / job.lstrip("/")) as database, database.transaction():
        metadata = unpack(database.result(0)).metadata
        answer = made_up(count, metadata.crs, classes=classes)
        found = answer.detections
        found.boxes[:, :2] *= metadata.width / 1000, metadata.height / 1000
        metadata.counts = dict(zip(classes, np.bincount(found.labels).tolist(), strict=True))
        database.save_result(0, pack(replace(answer, metadata=metadata)))
        database.save_inputs([successful_input(database.entry(0), metadata)])
    return answer
