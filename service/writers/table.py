"""What every format writes: the same rounded columns and outlines, some thousand rows at a time."""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import shapely

from skewbox.model.structures.boxes import Floats, Ints, corners
from skewbox.service.geo.georeferencing import PIXEL_CRS, is_in_degrees

if TYPE_CHECKING:
    from skewbox.service.inference.results import SceneResult


# About a tenth of a millimetre either way.
_DEGREE_DIGITS, _UNIT_DIGITS = 9, 4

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

_BYTES_AT_A_TIME = 1 << 20


@dataclass(frozen=True)
class Outlines:
    # (N, 5, 2), ending where they begin.
    rings: Floats
    # By row, the few that take the place of their ring.
    split: dict[int, shapely.MultiPolygon]


def close_outlines(corners: Floats, crs: str) -> Outlines:
    """Makes closed rings of (N, 4, 2) corners in `crs`, which may run either way round."""
    in_degrees = crs != PIXEL_CRS and is_in_degrees(crs)
    rings = corners[:, [0, 1, 2, 3, 0]].astype(np.float64, copy=False)
    # No box can reach the antimeridian without a corner on its half of the Earth.
    wraps = in_degrees and np.abs(rings[..., 0]).max(initial=0) >= 90
    if wraps:
        longitudes = np.unwrap(rings[..., 0], period=360)
        turns = np.floor((longitudes.min(axis=1, keepdims=True) + 180) / 360)
        rings[..., 0] = longitudes - 360 * turns
    first, second = rings[:, 2] - rings[:, 0], rings[:, 3] - rings[:, 1]
    clockwise = first[:, 0] * second[:, 1] < first[:, 1] * second[:, 0]
    rings[clockwise] = rings[clockwise, ::-1]
    rings = rings.round(_DEGREE_DIGITS if in_degrees else _UNIT_DIGITS)
    crossing = np.flatnonzero(rings[..., 0].max(axis=1) > 180).tolist() if wraps else []
    return Outlines(rings, {row: _split_at_antimeridian(rings[row]) for row in crossing})


def _split_at_antimeridian(ring: Floats) -> shapely.MultiPolygon:
    halves = [
        shapely.clip_by_rect(shapely.Polygon(ring - [turn, 0]), -180, -90, 180, 90)
        for turn in (0, 360)
    ]
    whole = shapely.MultiPolygon([half for half in halves if not half.is_empty])
    return shapely.transform(shapely.orient_polygons(whole), lambda xy: xy.round(_DEGREE_DIGITS))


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
    results: Iterable[tuple[str, "SceneResult"]]
    crs: str
    metadata: Mapping[str, Any]
    # Whether it has the column `image`.
    named: bool
    scratch: Path | None

    def rows(self) -> Iterator[Rows]:
        first_id = 0
        for image, result in self.results:
            # A file name need not be valid Unicode, but every format's text must be.
            image = image.encode(errors="replace").decode()
            for part in parts(result):
                labels = result.detections.labels[part].copy()
                ids = range(first_id, first_id + len(labels))
                numbers, outlines = _numbers(result, part), self._outlines(result, part)
                yield Rows(ids, image, result.classes, labels, numbers, outlines)
                first_id = ids.stop
            # Or it would still be held while the next is loaded.
            del result

    def _outlines(self, result: "SceneResult", part: slice) -> Outlines | None:
        if result.metadata.crs == self.crs:
            return close_outlines(result.detections.columns["outline"][part], self.crs)
        if self.crs == PIXEL_CRS:
            return close_outlines(corners(result.detections.boxes[part]), self.crs)
        if result.metadata.crs == PIXEL_CRS:
            return None
        raise ValueError(f"an answer in {result.metadata.crs} cannot join a file in {self.crs}")


def parts(result: "SceneResult") -> Iterator[slice]:
    for first in range(0, len(result.detections), _ROWS_AT_A_TIME):
        yield slice(first, first + _ROWS_AT_A_TIME)


def _numbers(result: "SceneResult", part: slice) -> Floats:
    found = result.detections[part]
    measured = (found.columns[name] for name in ("length_m", "width_m", "azimuth"))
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


def spooled(table: Table, save: Callable[[Table, Path], None], suffix: str) -> Iterator[bytes]:
    """What `save` writes to a temporary path. It may put other files beside that one."""
    with tempfile.TemporaryDirectory(dir=table.scratch) as folder:
        path = Path(folder, f"detections{suffix}")
        save(table, path)
        with path.open("rb") as file:
            while piece := file.read(_BYTES_AT_A_TIME):
                yield piece
