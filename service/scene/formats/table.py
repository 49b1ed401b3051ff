"""What every format writes: the same rounded columns and outlines, some thousand rows at a time."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from skewbox.model.boxes import Floats, Ints, corners
from skewbox.service.scene.features import PIXEL_CRS
from skewbox.service.scene.formats.outlines import Outlines, close_outlines

if TYPE_CHECKING:
    from skewbox.service.scene.pipeline import Answer

# The numeric columns, and the decimal places of each.
NUMBERS = {
    "score": 4,
    "x_px": 2,
    "y_px": 2,
    "length_px": 2,
    "width_px": 2,
    "angle_deg": 2,
    "length_m": 3,
    "width_m": 3,
    "azimuth_deg": 2,
}
_ROWS_AT_A_TIME = 4096


@dataclass(frozen=True)
class Rows:
    ids: range
    image: str
    classes: tuple[str, ...]
    labels: Ints
    # (N, len(NUMBERS)), with NaN where unknown.
    numbers: Floats
    # None for an image that has no place in the table's coordinate system.
    outlines: Outlines | None


@dataclass(frozen=True)
class Table:
    answers: Iterable[tuple[str, "Answer"]]
    crs: str
    metadata: Mapping[str, Any]
    # Whether it has the column `image`.
    named: bool
    scratch: Path | None

    def rows(self) -> Iterator[Rows]:
        first_id = 0
        for image, answer in self.answers:
            # A file name need not be valid Unicode, but every format's text must be.
            image = image.encode(errors="replace").decode()
            for part in parts(answer):
                labels = answer.features.detections.labels[part].copy()
                ids = range(first_id, first_id + len(labels))
                numbers, outlines = _numbers(answer, part), self._outlines(answer, part)
                yield Rows(ids, image, answer.classes, labels, numbers, outlines)
                first_id = ids.stop
            # Or it would still be held while the next is loaded.
            del answer

    def _outlines(self, answer: "Answer", part: slice) -> Outlines | None:
        if answer.metadata.crs == self.crs:
            return close_outlines(answer.features.outlines[part], self.crs)
        if self.crs == PIXEL_CRS:
            return close_outlines(corners(answer.features.detections.boxes[part]), self.crs)
        if answer.metadata.crs == PIXEL_CRS:
            return None
        raise ValueError(f"an answer in {answer.metadata.crs} cannot join a file in {self.crs}")


def parts(answer: "Answer") -> Iterator[slice]:
    for first in range(0, len(answer.features.detections), _ROWS_AT_A_TIME):
        yield slice(first, first + _ROWS_AT_A_TIME)


def _numbers(answer: "Answer", part: slice) -> Floats:
    features = answer.features
    found = features.detections[part]
    measured = features.lengths[part], features.widths[part], features.azimuths[part]
    numbers = np.column_stack(
        [found.scores, found.boxes[:, :4], np.degrees(found.boxes[:, 4]), *measured]
    ).astype(np.float64, copy=False)
    steps = 10.0 ** np.array(list(NUMBERS.values()))
    numbers = np.rint(numbers * steps) / steps
    # Rounding can carry an angle to the open end of its range.
    angles, azimuths = numbers[:, 5], numbers[:, 8]
    angles[angles >= 90] = -90.0
    azimuths[azimuths >= 180] = 0.0
    return numbers
