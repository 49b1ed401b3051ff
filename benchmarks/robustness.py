"""What the bundled model loses on other sensors, which are simulated from validation images.

python benchmarks/robustness.py DOTA_FOLDER [changes] [resolutions] [empty]
"""

import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import mean

import numpy as np
from PIL import Image

from skewbox.model.engine.metrics import rank_by_class
from skewbox.model.store.card import COMMON_CLASS_SIZE
from skewbox.model.structures.boxes import bounds
from skewbox.service.cli.shared import chosen_runtime
from skewbox.service.datasets.dota import read_label_file
from skewbox.service.inference.batcher import Batcher
from skewbox.service.inference.options import DetectOptions
from skewbox.service.inference.pipeline import detect
from skewbox.service.io.sources import Source

CAR_METRES, LEAST_CARS = 4.5, 3
# Metres a pixel of the image, and the option `scale`.
RESOLUTIONS = [(0.14, 1), (0.3, 1), (0.4, 1), (0.5, 1), (0.5, 1.25), (1, 1), (1, 2.5)]


def resized(scale, image):
    return image.resize([round(scale * side) for side in image.size])


CHANGES = {
    "Unchanged": lambda image: image,
    "Grey": lambda image: image.convert("L"),
    "Red and blue swapped": lambda image: Image.merge("RGB", image.split()[::-1]),
    "Resized by 1.5": partial(resized, 1.5),
}


class Bench:
    def __init__(self, folder, batcher, scratch):
        self.batcher, self.scratch, self.card = batcher, scratch, batcher.runtime.card
        self.truth = {
            path: read_label_file(folder / "labelTxt" / f"{path.stem}.txt").objects(
                self.card.classes
            )
            for path in sorted((folder / "images").iterdir())
        }

    def search(self, changes, **options):
        """Each changed image's detections, in the pixels of the original."""

        def one(path):
            image, file = Image.open(path), self.scratch / f"{path.stem}.tif"
            changed = changes[path](image)
            changed.save(file)
            answer = detect(Source(file, path.name), self.batcher, DetectOptions(**options))
            file.unlink()
            found, scale = answer.detections, changed.width / image.width
            return replace(found, boxes=found.boxes / [*[scale] * 4, 1]), self.truth[path]

        with ThreadPoolExecutor(2 * self.batcher.runtime.streams) as pool:
            return list(pool.map(one, changes))

    def precisions(self, changes, **options):
        rankings = rank_by_class(self.search(changes, min_score=0.05, **options)).items()
        return {self.card.classes[i]: 100 * own.average_precision() for i, own in rankings}


def row(*cells):
    print(f"| {' | '.join(f'{c:.1f}' if isinstance(c, float) else c for c in cells)} |", flush=True)


def changes(bench):
    counts = bench.card.training_objects
    common = [name for name, count in counts.items() if count >= COMMON_CLASS_SIZE]
    print("| Images | Common classes | All | small-vehicle |\n|---|---|---|---|")
    for name, change in CHANGES.items():
        ap = bench.precisions(dict.fromkeys(bench.truth, change))
        row(name, mean(ap[n] for n in common), mean(ap.values()), ap["small-vehicle"])


def resolutions(bench):
    """No image records its resolution, so the length of its cars stands in."""
    car, own = bench.card.classes.index("small-vehicle"), {}
    for path, objects in bench.truth.items():
        lengths = objects.boxes[(objects.labels == car) & ~objects.difficult, 2]
        if len(lengths) >= LEAST_CARS:
            own[path] = CAR_METRES / np.median(lengths)
    quartiles = np.percentile(list(own.values()), [25, 50, 75]).round(2)
    print(f"{len(own)} images, whose quartiles are {quartiles} m a pixel\n")
    names = "small-vehicle", "large-vehicle", "ship", "harbor", "swimming-pool"
    row("Metres a pixel", "`scale`", *names, "Mean")
    print("|---" * (3 + len(names)) + "|")
    for gsd, scale in RESOLUTIONS:
        ap = bench.precisions({p: partial(resized, own[p] / gsd) for p in own}, scale=scale)
        row(str(gsd), str(scale), *(ap[n] for n in names), mean(ap[n] for n in names))


def empty(bench, side=256):
    """Counts what is found in squares that no label touches. Some of it is real, but unlabelled."""
    squares = found_there = 0
    pairs = bench.search(dict.fromkeys(bench.truth, CHANGES["Unchanged"]))
    for path, (found, objects) in zip(bench.truth, pairs, strict=True):
        extents = bounds(objects.boxes)
        for place in np.ndindex(*np.array(Image.open(path).size) // side):
            start = side * np.array(place)
            if not ((extents[:, :2] < start + side) & (extents[:, 2:] > start)).all(axis=1).any():
                squares += 1
                found_there += (found.boxes[:, :2] // side == place).all(axis=1).sum()
    print(f"{found_there} objects in {squares * side**2 / 1e6:.0f} megapixels with no label")


def main(folder, *tables):
    known = {table.__name__: table for table in (changes, resolutions, empty)}
    with (
        tempfile.TemporaryDirectory() as scratch,
        Batcher(chosen_runtime(None, None, None)) as batcher,
    ):
        bench = Bench(Path(folder), batcher, Path(scratch))
        for name in tables or known:
            known[name](bench)
            print()


if __name__ == "__main__":
    main(*sys.argv[1:])
