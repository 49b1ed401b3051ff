"""What the bundled model loses on grey, enlarged or shrunken validation images.

python benchmarks/robustness.py DOTA_FOLDER
"""

import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from statistics import mean

from PIL import Image

from skewbox.model.card import COMMON_CLASS_SIZE
from skewbox.model.data.dota import read_label_file
from skewbox.model.scoring import rank_by_class
from skewbox.service.cli.shared import chosen_runtime
from skewbox.service.scene.batcher import Batcher
from skewbox.service.scene.options import DetectOptions
from skewbox.service.scene.pipeline import detect
from skewbox.service.scene.raster import Source

# A name, Pillow's mode, and a scale.
CHANGES = [("Unchanged", "RGB", 1), ("Grey", "L", 1)]
CHANGES += [(f"Resized by {scale}", "RGB", scale) for scale in (0.5, 0.75, 1.5, 2)]


def main(folder):
    paths, runtime = sorted(Path(folder, "images").iterdir()), chosen_runtime(None, None, None)
    card, options = runtime.card, DetectOptions(min_score=0.05)
    common = [n for n, count in card.training_objects.items() if count >= COMMON_CLASS_SIZE]
    print("| Images | Common classes | All | small-vehicle |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch, Batcher(runtime) as batcher:

        def search(path, mode, scale):
            image, changed = Image.open(path).convert(mode), Path(scratch, f"{path.stem}.tif")
            image.resize([round(scale * side) for side in image.size]).save(changed)
            found = detect(Source(changed, path.name), batcher, options).features.detections
            changed.unlink()
            truth = read_label_file(Path(folder, "labelTxt", f"{path.stem}.txt"))
            return replace(found, boxes=found.boxes / [*[scale] * 4, 1]), truth.objects(
                card.classes
            )

        for name, mode, scale in CHANGES:
            with ThreadPoolExecutor(2 * runtime.streams) as pool:
                pairs = list(pool.map(search, paths, [mode] * len(paths), [scale] * len(paths)))
            rankings = rank_by_class(pairs).items()
            ap = {card.classes[label]: 100 * own.average_precision() for label, own in rankings}
            scores = mean(ap[n] for n in common), mean(ap.values()), ap["small-vehicle"]
            print(f"| {name} | {' | '.join(f'{score:.1f}' for score in scores)} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
