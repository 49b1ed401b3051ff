"""From an image's pixels to the ground."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np
import pyproj
from pyproj.exceptions import ProjError
from rasterio.io import DatasetReader
from rasterio.transform import GCPTransformer, RPCTransformer

from skewbox.model.boxes import Floats
from skewbox.service.scene.errors import OptionError, UnusableImageError

LONGITUDE_LATITUDE = "EPSG:4326"
_ELLIPSOID = pyproj.Geod(ellps="WGS84")

PixelsToMap = Callable[[Floats, Floats], tuple[Floats, Floats]]


@functools.lru_cache(maxsize=64)
def _transformer(source: str, target: str) -> pyproj.Transformer:
    return pyproj.Transformer.from_crs(source, target, always_xy=True)


@functools.lru_cache(maxsize=64)
def _horizontal_kind(crs: str) -> str | None:
    """'geographic', 'projected', or None for one that gives no place on the Earth."""
    try:
        parsed = pyproj.CRS(crs)
        _transformer(crs, LONGITUDE_LATITUDE)
    except ProjError:
        return None
    return "geographic" if parsed.is_geographic else "projected" if parsed.is_projected else None


def check_output_crs(crs: str) -> None:
    if _horizontal_kind(crs) is None:
        raise OptionError(f"crs: {crs} is not a known geographic or projected coordinate system")


def is_in_degrees(crs: str) -> bool:
    return _horizontal_kind(crs) == "geographic"


@dataclass(frozen=True)
class Location:
    to_map: PixelsToMap
    crs: str
    name: str

    def project(self, points: Floats, crs: str = LONGITUDE_LATITUDE) -> Floats:
        """(..., 2) pixel positions in `crs`, with x or longitude first."""
        if not points.size:
            return points
        x, y = self.to_map(points[..., 0].ravel(), points[..., 1].ravel())
        projected = np.column_stack(_transformer(self.crs, crs).transform(x, y))
        if not np.isfinite(projected).all() or (
            crs == LONGITUDE_LATITUDE and (np.abs(projected) > [361, 90]).any()
        ):
            raise UnusableImageError(
                f"the location of {self.name} has no valid coordinates in {crs}; check that its "
                "coordinate system is the right one"
            )
        return projected.reshape(points.shape)

    def measure(self, starts: Floats, ends: Floats) -> tuple[Floats, Floats]:
        """Metres on the ellipsoid, and degrees from true north, between (N, 2) pixel positions."""
        azimuth, _, metres = _ELLIPSOID.inv(*self.project(starts).T, *self.project(ends).T)
        return np.asarray(metres), np.asarray(azimuth)

    def pixel_size(self, width: int, height: int) -> Floats:
        """Metres across and down the pixel at the image's centre."""
        centre = np.full((2, 2), [width / 2, height / 2])
        metres, _ = self.measure(centre - np.eye(2) / 2, centre + np.eye(2) / 2)
        if not (metres > 0).all():
            raise UnusableImageError(f"the location of {self.name} gives its pixels no size")
        return metres


def find_location(
    dataset: DatasetReader, name: str, stack: ExitStack
) -> tuple[Location | None, list[str]]:
    """The location that the file records, if any, and what a user should know about it."""
    points, points_crs = dataset.gcps
    affine, notes = dataset.transform, []
    to_map: PixelsToMap
    if dataset.crs and not affine.is_identity:
        crs = dataset.crs.to_wkt()

        def to_map(x: Floats, y: Floats) -> tuple[Floats, Floats]:
            return affine.a * x + affine.b * y + affine.c, affine.d * x + affine.e * y + affine.f

    elif dataset.rpcs:
        # At the default height of zero, boxes on high ground would move by hundreds of metres.
        height = dataset.rpcs.height_off
        to_map = _through(stack.enter_context(RPCTransformer(dataset.rpcs)), height)
        crs = LONGITUDE_LATITUDE
        notes = [f"Positions are approximate: they come from RPCs, at a height of {height:.0f} m."]
    elif points and points_crs:
        to_map, crs = (
            _through(stack.enter_context(GCPTransformer(points)), 0.0),
            points_crs.to_wkt(),
        )
    elif affine.is_identity and not points:
        return None, []
    else:
        return None, [
            "The image has map coordinates but no coordinate system, so boxes are in pixels."
        ]
    if _horizontal_kind(crs) is None:
        return None, [
            "The image's coordinate system is not tied to the Earth, so boxes are in pixels."
        ]
    return Location(to_map, crs, name), notes


def _through(transformer: GCPTransformer | RPCTransformer, height: float) -> PixelsToMap:
    return lambda x, y: transformer.xy(y, x, np.full_like(x, height), offset="ul")
