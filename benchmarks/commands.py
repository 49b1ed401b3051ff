"""Times start-up, `eval` and training's data loading, on some images and on ten times as many.

python benchmarks/commands.py DOTA_FOLDER
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

import cv2

from harness.processes import serving, skewbox
from skewbox.model.data.augmentation import CropSampler
from skewbox.model.data.options import DatasetOptions
from skewbox.model.data.samples import TrainingSet
from skewbox.model.engine.recipe import RECIPES
from skewbox.model.store.card import BUNDLED_MODEL, read_card
from skewbox.service.datasets.dataset import SCORING_SPLITS, Dataset
from skewbox.service.datasets.images import PixelStore, served_size, training_images

CROPS = 500


def seconds(work, repeats=1):
    taken = []
    for _ in range(repeats):
        started = time.perf_counter()
        work()
        taken.append(time.perf_counter() - started)
    return statistics.median(taken)


def run(*arguments):
    skewbox(*arguments).check_returncode()


def repeated(source, copies, folder):
    for path in (*source.glob("images/*"), *source.glob("labelTxt/*")):
        (folder / path.parent.name).mkdir(parents=True, exist_ok=True)
        for copy in range(copies):
            (folder / path.parent.name / f"{copy}-{path.name}").symlink_to(path.resolve())
    return folder


def until_ready(folder):
    started = time.perf_counter()
    with serving(folder):
        return time.perf_counter() - started


def loading(folder):
    """Seconds to read the labels, and crops a second on one core before and after decoding."""
    started, card = time.perf_counter(), read_card(BUNDLED_MODEL)
    dataset, store = Dataset(folder, DatasetOptions()), PixelStore(folder / ".pixels")
    images = [
        image
        for sample in dataset.read(dataset.find_split(None, SCORING_SPLITS))
        for image in training_images(sample, served_size(sample, card), card.classes, store)
    ]
    size, augmentation = card.network.training_size, RECIPES["nano"].augmentation
    crops = CropSampler([TrainingSet(images)], size=size, augmentation=augmentation, seed=0)
    ready = time.perf_counter() - started
    rates = [CROPS / seconds(lambda: [crops[i] for i in range(CROPS)]) for _ in range(2)]
    return ready, *rates


def main(source):
    cv2.setNumThreads(1)
    images = sorted(Path(source, "images").iterdir())
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        once = seconds(lambda: run("detect", images[0]), 5)
        ready = statistics.median(until_ready(scratch) for _ in range(3))
        print(f"detect, one image: {once:.2f} s. serve, until it is ready: {ready:.2f} s\n")
        print("| Images | eval, s | Reading labels, s | Crops/s | The same crops again |")
        print("|---|---|---|---|---|")
        for copies in (1, 10):
            folder = repeated(Path(source), copies, scratch / str(copies))
            scoring = seconds(lambda folder=folder: run("eval", "--data", folder))
            ready, first, again = loading(folder)
            figures = f"{scoring:.1f} | {ready:.1f} | {first:.0f} | {again:.0f}"
            print(f"| {copies * len(images):,} | {figures} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
