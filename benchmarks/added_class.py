"""How well a model learns a class that it has never seen, from 50 objects, and what it keeps.

python benchmarks/added_class.py DOTA_FOLDER OUTPUT [--name storage-tank]

A trial `nano` is trained from ImageNet on the images without that class. The class is then added
with default settings, from images in which it alone is labelled.
"""

import argparse
import json
import random
import subprocess
import time
from pathlib import Path
from statistics import mean

from harness.processes import SKEWBOX
from skewbox.model.store.card import CARD_FILE, COMMON_CLASS_SIZE, read_card
from skewbox.service.datasets.dota import read_label_file

OBJECTS, MOST_AN_IMAGE, TRIAL_STEPS = 50, 8, 1300


def skewbox(*arguments):
    command = [SKEWBOX, *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def copy(labels, folder, keeps=lambda line: True):
    """Links a label file's image into `folder`, beside the lines that `keeps` takes."""
    (image,) = (labels.parents[1] / "images").glob(f"{labels.stem}.*")
    for name in ("images", "labelTxt"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    (folder / "images" / image.name).unlink(missing_ok=True)
    (folder / "images" / image.name).symlink_to(image.resolve())
    lines = filter(keeps, labels.read_text().splitlines(keepends=True))
    (folder / "labelTxt" / labels.name).write_text("".join(lines))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--name", default="storage-tank")
    arguments = parser.parse_args()
    name, output = arguments.name, arguments.output
    files, count = sorted((arguments.data / "train" / "labelTxt").iterdir()), 0
    if not (output / "trial" / CARD_FILE).exists():
        for path in files:
            if name not in read_label_file(path).names:
                copy(path, output / "others")
        options = "--steps", TRIAL_STEPS, "--val-share", 0
        skewbox("train", "--data", output / "others", "-o", output / "trial", *options)
    random.Random(0).shuffle(files)
    for path in files:
        own = read_label_file(path).clear_names.count(name)
        if 1 <= own <= min(MOST_AN_IMAGE, OBJECTS - count):
            copy(path, output / "few", lambda line: name in line.split())
            count += own

    started = time.perf_counter()
    skewbox("train", "--data", output / "few", "--init", output / "trial", "-o", output / "added")
    print(f"{count} objects, {time.perf_counter() - started:.0f} s")
    objects = read_card(output / "trial").training_objects
    common = [own for own in objects if objects[own] >= COMMON_CLASS_SIZE]
    for model in ("trial", "added"):
        options = "--model", output / model, "--precision", "fp32", "--json"
        scores = json.loads(skewbox("eval", "--data", arguments.data, *options))["ap50"]
        print(
            f"{model}: common {mean(scores[own] for own in common):.2f}, {name} {scores.get(name)}"
        )


if __name__ == "__main__":
    main()
