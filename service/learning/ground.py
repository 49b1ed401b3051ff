"""Where an image lies on the Earth, and shapes on the ground in its pixels.

Shapes on the ground are in degrees of longitude and latitude. One that crosses the antimeridian
runs past ±180 rather than jumping.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import shapely
from shapely import Geometry, affinity

from skewbox.model.boxes import Floats, Ints
from skewbox.model.data.labels import Size
from skewbox.service.scene.location import Location, find_location
from skewbox.service.scene.raster import GDAL_ERRORS, Source, exif_orientation, open_raster

_TURNS = (-360, 0, 360)
_PIECES_AN_EDGE = 16


@dataclass(frozen=True)
class Frame:
    """What an image's header says."""

    size: Size
    # Metres across and down a pixel, by its location or else by its labels.
    metres: Floats | None = None
    # Half a pixel short of the edge, so that neighbouring tiles do not meet. None with no location.
    footprint: Geometry | None = None

    @property
    def outline(self) -> Geometry:
        return shapely.box(0, 0, *self.size)

    @property
    def gsd(self) -> float | None:
        return None if self.metres is None else math.sqrt(self.metres.prod())

    @property
    def aspect(self) -> Floats:
        """Times this, pixels are square on the ground."""
        return np.ones(2) if self.metres is None else self.metres / math.sqrt(self.metres.prod())


class Ground:
    """Between a located image's pixels and the ground."""

    def __init__(self, location: Location, size: Size) -> None:
        self._location, self._size = location, size
        self._longitude = location.project(np.array(size) / 2)[0]

    def from_pixels(self, points: Floats) -> Floats:
        return unwrap(self._location.project(points), self._longitude)

    def to_pixels(self, points: Floats) -> Floats:
        return self._location.to_pixels(points) if len(points) else points

    def footprint(self, margin: float) -> Geometry:
        outline = shapely.box(-margin, -margin, *np.add(self._size, margin))
        return shapely.transform(with_short_edges(outline), self.from_pixels)

    def part_in(self, area: Geometry) -> Geometry:
        """The pixels that an area of any size covers."""
        around = self.footprint(0.02 * max(self._size) + 2)
        near = shapely.union_all([affinity.translate(area, turn) & around for turn in _TURNS])
        if near.area == 0:
            return shapely.Polygon()
        pixels = shapely.transform(with_short_edges(near), self.to_pixels)
        return polygons_of(shapely.make_valid(pixels) & shapely.box(0, 0, *self._size))


def read_frame(path: Path) -> Frame:
    """Unlike opening a scene, this decodes no pixel."""
    with _header(path) as (size, location):
        if location is None:
            return Frame(size)
        inset = min(0.5, min(size) / 4)
        return Frame(size, location.pixel_size(*size), Ground(location, size).footprint(-inset))


@contextmanager
def open_ground(path: Path) -> Iterator[Ground]:
    with _header(path) as (size, location):
        assert location is not None
        yield Ground(location, size)


def touching(tree: shapely.STRtree, shape: Geometry) -> Ints:
    """The places of the shapes in `tree` that meet `shape`, on either side of the antimeridian."""
    return np.unique(tree.query([affinity.translate(shape, t) for t in _TURNS], "intersects")[1])


def unwrap(points: Floats, longitude: float | Floats) -> Floats:
    """The same places, within half a turn of `longitude`."""
    return points - 360 * np.round((points[..., 0] - longitude) / 360)[..., None] * [1, 0]


def with_short_edges(shape: Geometry) -> Geometry:
    """A long straight edge bends in another coordinate system."""
    return shapely.segmentize(shape, shape.length / (4 * _PIECES_AN_EDGE))


def polygons_of(shape: Geometry) -> Geometry:
    """Without the stray lines and points that cutting leaves."""
    parts = shapely.get_parts(shapely.get_parts(shape))
    return shapely.MultiPolygon(parts[shapely.area(parts) > 0].tolist())


@contextmanager
def _header(path: Path) -> Iterator[tuple[Size, Location | None]]:
    source = Source(path, str(path))
    with ExitStack() as stack:
        try:
            dataset = stack.enter_context(open_raster(source))
            location, _ = find_location(dataset, source.name, None, stack)
            is_transposed = location is None and exif_orientation(dataset, source) > 4
            yield dataset.shape[:: 1 if is_transposed else -1], location
        except GDAL_ERRORS as error:
            raise source.damaged(error) from None
