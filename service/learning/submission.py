"""The files that DOTA's evaluation server takes for Task 1, oriented boxes."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

from skewbox.model.errors import DataError
from skewbox.model.files import replacing
from skewbox.service.learning.datasets import Split
from skewbox.service.learning.evaluation import Found


def check_names(split: Split) -> None:
    """A line names its image by the file's stem, in a field of its own."""
    for stem, count in Counter(sample.path.stem for sample in split).items():
        if count > 1 or len(stem.split()) != 1:
            raise DataError(
                f"--task1 needs image names that differ and have no space, unlike {stem!r}"
            )


def write_task1(split: Split, found: Sequence[Found], classes: Sequence[str], folder: Path) -> None:
    for label, name in enumerate(classes):
        path = folder / f"Task1_{quote('-'.join(name.split()), safe='')}.txt"
        with replacing(path) as partial, partial.open("w", encoding="utf-8") as file:
            for sample, own in zip(split, found, strict=True):
                chosen = own.detections.labels == label
                rows = own.outlines[chosen].reshape(-1, 8).tolist()
                for score, row in zip(own.detections.scores[chosen], rows, strict=True):
                    points = " ".join(f"{value:.2f}" for value in row)
                    file.write(f"{sample.path.stem} {score:.6f} {points}\n")
