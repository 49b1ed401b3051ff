"""Times each output format on one core, and measures the memory that writing takes.

python benchmarks/formats.py [--boxes 10000 1000000] [--formats geojson gpkg]
"""

import argparse
import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor

from harness.results import made_up
from skewbox.model.data.samples import DOTA_CLASSES
from skewbox.service.inference.results import SceneResult
from skewbox.service.writers import FORMATS, write_result, write_results

BOXES_AN_IMAGE = 10_000


def random_answer(count: int) -> SceneResult:
    return made_up(count, classes=DOTA_CLASSES)


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def measure(name: str, count: int) -> str:
    """A job of small answers goes first, so that a large answer's own memory hides nothing."""
    small = random_answer(min(count, BOXES_AN_IMAGE))
    b"".join(write_result(random_answer(10), name))
    before = peak_megabytes()
    images = ((f"{i}.tif", small) for i in range(count // len(small.detections)))
    started = time.process_time()
    sum(map(len, write_results(images, name, crs="EPSG:4326", metadata={})))
    job_seconds, memory = time.process_time() - started, peak_megabytes() - before

    answer = random_answer(count)
    started = time.process_time()
    size = sum(map(len, write_result(answer, name)))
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
