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

from skewbox.model.boxes import corners
from skewbox.service.scene.formats.spool import spooled
from skewbox.service.scene.formats.table import NUMBERS, Table, parts
from skewbox.service.scene.formats.text import Words, fill, literal, pick, words

if TYPE_CHECKING:
    from skewbox.service.scene.pipeline import Answer

_CORNERS = b" ".join([b"%b"] * 8)
_LONGEST_NAME_BYTES = 200


def write(table: Table) -> Iterator[bytes]:
    if table.named:
        yield from spooled(table, _save_archive, ".zip")
        return
    for _, answer in table.answers:
        for part in parts(answer):
            yield _label_lines(answer, part, _points(answer, part))


def _points(answer: "Answer", part: slice) -> Words:
    points = corners(answer.features.detections.boxes[part])
    return words(points.reshape(-1, 8).round(NUMBERS["x_px"]))


def _label_lines(answer: "Answer", part: slice, points: Words) -> bytes:
    """The last field marks a difficult object, so a score there would have tools ignore it."""
    names = ["-".join(name.split()).encode() for name in answer.classes]
    return fill(_CORNERS + b" %b 0\n", points, pick(names, answer.features.detections.labels[part]))


def _save_archive(table: Table, path: Path) -> None:
    stems, class_stems = _Stems(), _Stems()
    images: dict[str, str] = {}
    results: dict[str, Path] = {}
    with ZipFile(path, "w") as archive:
        for image, answer in table.answers:
            stem = stems.add(PurePosixPath(image).stem)
            images[stem] = image.encode(errors="replace").decode()
            for name in answer.classes:
                if name not in results:
                    results[name] = path.with_name(f"Task1_{class_stems.add(name)}.txt")
                    results[name].touch()
            _add_image(archive, stem, answer, results)
            # Or it would still be held while the next is loaded.
            del answer
        for result in results.values():
            archive.write(result, f"Task1/{result.name}")
        archive.writestr("images.json", to_json(images, indent=1))


def _add_image(archive: ZipFile, stem: str, answer: "Answer", results: dict[str, Path]) -> None:
    template = literal(stem.encode()) + b" %b " + _CORNERS + b"\n"
    with archive.open(f"labelTxt/{stem}.txt", "w", force_zip64=True) as label_file:
        for part in parts(answer):
            found, points = answer.features.detections[part], _points(answer, part)
            label_file.write(_label_lines(answer, part, points))
            scores = words(found.scores.astype(np.float64).round(NUMBERS["score"]))
            for label in np.unique(found.labels):
                chosen = found.labels == label
                with results[answer.classes[label]].open("ab") as result_file:
                    result_file.write(fill(template, scores[chosen], points[chosen]))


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
