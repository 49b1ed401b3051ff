"""A model's accuracy on satellite imagery, empty ground and iSAID, through POST /detect.

python benchmarks/accuracy.py DATA [SET ...] [--model FOLDER] [--precision P] [--draw FOLDER]

DATA holds the data sets that recipes/nano.yaml names, each in DOTA's layout with a val split.
"""

import argparse
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from statistics import mean

import numpy as np
from PIL import Image, ImageDraw

from harness.geometry import feature_boxes
from harness.processes import serving
from skewbox.model.data.samples import too_short_to_label
from skewbox.model.engine.metrics import rank_by_class
from skewbox.model.store.card import BUNDLED_MODEL, COMMON_CLASS_SIZE, read_card
from skewbox.model.structures.boxes import canonical, corners, upright_hulls
from skewbox.model.structures.detections import Detections
from skewbox.service.datasets.dota import read_label_file
from skewbox.service.writers.preview import COLOURS

SETS = ("hrsc-ships", "spot-tanks", "pleiades-aircraft", "planet-ships", "wilderness", "isaid")
HRSC_MIN_LENGTH = 60


def search(server, card, path, **options):
    """An image's detections, and its labels."""
    labels = read_label_file(path.parents[1] / "labelTxt" / f"{path.stem}.txt")
    answer = server.detect(path, **options, **{"gsd": labels.gsd} if labels.gsd else {})
    properties = [feature["properties"] for feature in answer["features"]]
    found = Detections(
        feature_boxes(answer),
        np.array([own["score"] for own in properties]),
        np.array([card.classes.index(own["class"]) for own in properties], int),
    )
    return found, labels.objects(card.classes)


def by_the_sets_rule(name, found, truth):
    if name == "hrsc-ships":
        return found[~too_short_to_label(found.boxes, truth.boxes, HRSC_MIN_LENGTH)]
    if name == "planet-ships":
        return replace(found, boxes=canonical(upright_hulls(found.boxes)))
    return found


def report(name, card, results):
    if name == "wilderness":
        count = sum(len(found) for found, _ in results)
        print(f"{name}: {count} objects in {len(results)} images")
        return
    rankings = rank_by_class([(by_the_sets_rule(name, *pair), pair[1]) for pair in results])
    scores = {}
    for label, ranking in rankings.items():
        kind, (ranked, hits) = card.classes[label], ranking.judge()
        reported, scores[kind] = hits[ranked >= card.min_scores[label]], ranking.average_precision()
        print(
            f"{name}, {ranking.object_count} {kind}: AP50 {100 * scores[kind]:.1f}; at "
            f"{card.min_scores[label]}, precision {reported.sum() / max(len(reported), 1):.1%} and "
            f"recall {reported.sum() / ranking.object_count:.1%}"
        )
    if len(scores) > 1:
        common = [scores[n] for n in scores if card.training_objects[n] >= COMMON_CLASS_SIZE]
        print(f"{name}: common {100 * mean(common):.1f}, all {100 * mean(scores.values()):.1f}")


def draw(path, found, card, folder):
    picture = Image.open(path).convert("RGB")
    pen = ImageDraw.Draw(picture)
    found = found[found.scores >= np.array(card.min_scores)[found.labels]]
    for ring, label in zip(corners(found.boxes), found.labels, strict=True):
        pen.polygon(ring.ravel().tolist(), outline=COLOURS[label % len(COLOURS)], width=2)
    folder.mkdir(parents=True, exist_ok=True)
    picture.save(folder / f"{path.stem}.jpg", quality=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("sets", nargs="*", default=SETS)
    parser.add_argument("--model", type=lambda text: Path(text).resolve())
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--draw", type=Path, help="A folder for each image with its boxes")
    arguments = parser.parse_args()
    model = ["--model", arguments.model] if arguments.model else []
    with (
        tempfile.TemporaryDirectory() as scratch,
        serving(Path(scratch), *model, "--precision", arguments.precision) as server,
        ThreadPoolExecutor(2) as pool,
    ):
        (served,) = server.client.get("/models").json()["models"]
        card = read_card(arguments.model or BUNDLED_MODEL)
        print(f"{card.name} on {served['backend']} in {served['precision']}")
        for name in arguments.sets:
            paths = sorted((arguments.data / name / "val" / "images").iterdir())
            options = {} if name == "wilderness" else {"min_score": 0.05}
            searches = [pool.submit(search, server, card, path, **options) for path in paths]
            results = [own.result() for own in searches]
            report(name, card, results)
            for path, (found, _) in zip(paths, results, strict=True) if arguments.draw else ():
                draw(path, found, card, arguments.draw / name)


if __name__ == "__main__":
    main()
