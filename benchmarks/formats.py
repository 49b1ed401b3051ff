"""Times each output format on one core, and measures the memory that writing takes.

python benchmarks/formats.py [--boxes 10000 1000000] [--formats geojson gpkg]
"""

import argparse
import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np

from skewbox.model.boxes import corners
from skewbox.model.data.dota import DOTA_CLASSES
from skewbox.model.detections import Detections
from skewbox.service.scene.features import Features
from skewbox.service.scene.formats import FORMATS, write_answer, write_answers
from skewbox.service.scene.pipeline import Answer, Metadata

BOXES_AN_IMAGE = 10_000


def random_answer(count: int) -> Answer:
    random = np.random.default_rng(0)
    boxes = random.uniform([0, 0, 20, 5, -1.5], [20_000, 20_000, 80, 20, 1.5], (count, 5))
    found = Detections(boxes, random.uniform(0.05, 1, count), random.integers(0, 15, count))
    outlines = corners(boxes) * [7e-6, -4.5e-6] + [4.3, 51.9]
    lengths, widths = boxes[:, 2:4].T / 2
    features = Features(found, outlines, lengths, widths, random.uniform(0, 180, count))
    return Answer(features, DOTA_CLASSES, Metadata.model_construct(crs="EPSG:4326"))


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def measure(name: str, count: int) -> str:
    """A job of small answers goes first, so that a large answer's own memory hides nothing."""
    small = random_answer(min(count, BOXES_AN_IMAGE))
    b"".join(write_answer(random_answer(10), name))
    before = peak_megabytes()
    images = ((f"{i}.tif", small) for i in range(count // len(small.features.detections)))
    started = time.process_time()
    sum(map(len, write_answers(images, name, crs="EPSG:4326", metadata={})))
    job_seconds, memory = time.process_time() - started, peak_megabytes() - before

    answer = random_answer(count)
    started = time.process_time()
    size = sum(map(len, write_answer(answer, name)))
    seconds = time.process_time() - started
    rates = f"{count / seconds:,.0f} | {count / job_seconds:,.0f}"
    return f"| `{name}` | {count:,} | {rates} | {memory:.0f} | {size / count:.0f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--boxes", type=int, nargs="+", default=[10_000, 1_000_000])
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    arguments = parser.parse_args()
    print(
        "| Format | Boxes | A CPU-second, one image | In a job | Added memory, MB | Bytes a box |"
    )
    print("|---|---|---|---|---|---|")
    # A new process for each row, since the peak of memory never falls.
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        for name in arguments.formats:
            for count in arguments.boxes:
                print(pool.submit(measure, name, count).result(), flush=True)


if __name__ == "__main__":
    main()
