"""DOTA's text files, always in the source image's pixels.

One image gives a label file. Several give an archive of those, and of the Task 1 result files that
DOTA's scoring tools read, which are the only ones with a place for the score.
"""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING
from zipfile import ZipFile

import numpy as np
from pydantic_core import to_json

from skewbox.model.structures.boxes import Floats, corners
from skewbox.service.writers.table import NUMBERS, Table, parts, spooled
from skewbox.service.writers.text import Words, fill, literal, pick, words

if TYPE_CHECKING:
    from skewbox.service.inference.results import SceneResult

_CORNERS = b" ".join([b"%b"] * 8)
_LONGEST_NAME_BYTES = 200


def write_dota(table: Table) -> Iterator[bytes]:
    if table.named:
        yield from spooled(table, _save_archive, ".zip")
        return
    for _, result in table.results:
        for part in parts(result):
            yield _label_lines(result, part, _points(result, part))


def task1_lines(stem: str, scores: Floats, points: Words, digits: int) -> bytes:
    """Writes `image score x1 y1 … x4 y4` for each object, with the score rounded to `digits`."""
    template = literal(stem.encode()) + b" %b " + _CORNERS + b"\n"
    return fill(template, words(scores.astype(np.float64).round(digits)), points)


def corner_words(points: Floats) -> Words:
    return words(points.reshape(-1, 8).round(NUMBERS["x_px"]))


def _points(result: "SceneResult", part: slice) -> Words:
    return corner_words(corners(result.detections.boxes[part]))


def _label_lines(result: "SceneResult", part: slice, points: Words) -> bytes:
    """The last field marks a difficult object, so a score there would have tools ignore it."""
    names = ["-".join(name.split()).encode() for name in result.classes]
    return fill(_CORNERS + b" %b 0\n", points, pick(names, result.detections.labels[part]))


def _save_archive(table: Table, path: Path) -> None:
    stems, class_stems = _Stems(), _Stems()
    images: dict[str, str] = {}
    results: dict[str, Path] = {}
    with ZipFile(path, "w") as archive:
        for image, result in table.results:
            stem = stems.add(PurePosixPath(image).stem)
            images[stem] = image.encode(errors="replace").decode()
            for name in result.classes:
                if name not in results:
                    results[name] = path.with_name(f"Task1_{class_stems.add(name)}.txt")
                    results[name].touch()
            _add_image(archive, stem, result, results)
            # Or it would still be held while the next is loaded.
            del result
        for file in results.values():
            archive.write(file, f"Task1/{file.name}")
        archive.writestr("images.json", to_json(images, indent=1))


def _add_image(
    archive: ZipFile, stem: str, result: "SceneResult", results: dict[str, Path]
) -> None:
    with archive.open(f"labelTxt/{stem}.txt", "w", force_zip64=True) as label_file:
        for part in parts(result):
            found, points = result.detections[part], _points(result, part)
            label_file.write(_label_lines(result, part, points))
            for label in np.unique(found.labels):
                chosen = found.labels == label
                with results[result.classes[label]].open("ab") as result_file:
                    result_file.write(
                        task1_lines(stem, found.scores[chosen], points[chosen], NUMBERS["score"])
                    )


class _Stems:
    """File names that are one word each, stay in their folder, and differ on any file system."""

    def __init__(self) -> None:
        self._uses: Counter[str] = Counter()

    def add(self, name: str) -> str:
        safe = re.sub(r'[\s\x00-\x1f\ud800-\udfff/\\:*?"<>|]+', "-", name).lstrip(".-=+@")
        stem = base = safe.encode()[:_LONGEST_NAME_BYTES].decode(errors="ignore") or "unnamed"
        while self._uses[stem.casefold()]:
            self._uses[base.casefold()] += 1
            stem = f"{base}-{self._uses[base.casefold()]}"
        self._uses[stem.casefold()] += 1
        return stem
