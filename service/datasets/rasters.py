"""A labelled image's size and georeferencing, read from its header alone."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import shapely
from shapely import Geometry

from skewbox.model.structures.boxes import Floats
from skewbox.service.datasets.labels import Size
from skewbox.service.geo.geometry import (
    area_in_pixels,
    unwrap,
    with_short_edges,
)
from skewbox.service.geo.georeferencing import Georeferencing, read_georeferencing
from skewbox.service.io.dataset import exif_orientation, open_dataset
from skewbox.service.io.gdal import GDAL_ERRORS
from skewbox.service.io.sources import Source


@dataclass(frozen=True)
class RasterInfo:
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


class GroundTransform:
    """The mapping between a located image's pixels and the ground."""

    def __init__(self, georeferencing: Georeferencing, size: Size) -> None:
        self._georeferencing, self._size = georeferencing, size
        self._longitude = georeferencing.project(np.array(size) / 2)[0]

    def from_pixels(self, points: Floats) -> Floats:
        return unwrap(self._georeferencing.project(points), self._longitude)

    def to_pixels(self, points: Floats) -> Floats:
        return self._georeferencing.to_pixels(points) if len(points) else points

    def footprint(self, margin: float) -> Geometry:
        outline = shapely.box(-margin, -margin, *np.add(self._size, margin))
        return shapely.transform(with_short_edges(outline), self.from_pixels)

    def part_in(self, area: Geometry) -> Geometry:
        return area_in_pixels(area, self._size, self._georeferencing)


def read_raster_info(path: Path) -> RasterInfo:
    """Reads an image's header. Unlike opening a scene, it decodes no pixel."""
    with _header(path) as (size, georeferencing):
        if georeferencing is None:
            return RasterInfo(size)
        inset = min(0.5, min(size) / 4)
        return RasterInfo(
            size,
            georeferencing.pixel_size(*size),
            GroundTransform(georeferencing, size).footprint(-inset),
        )


@contextmanager
def open_ground_transform(path: Path) -> Iterator[GroundTransform]:
    with _header(path) as (size, georeferencing):
        assert georeferencing is not None
        yield GroundTransform(georeferencing, size)


@contextmanager
def _header(path: Path) -> Iterator[tuple[Size, Georeferencing | None]]:
    source = Source(path, str(path))
    with ExitStack() as stack:
        try:
            dataset = stack.enter_context(open_dataset(source))
            georeferencing, _ = read_georeferencing(dataset, source.name, None, stack)
            is_transposed = georeferencing is None and exif_orientation(dataset) > 4
            yield dataset.shape[:: 1 if is_transposed else -1], georeferencing
        except GDAL_ERRORS as error:
            raise source.damaged(error) from None
