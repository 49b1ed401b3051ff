"""From an image's pixels to the ground."""

import functools
import re
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass

import numpy as np
import pyproj
from pyproj.exceptions import ProjError
from rasterio.control import GroundControlPoint
from rasterio.io import DatasetReader
from rasterio.transform import Affine, GCPTransformer, RPCTransformer

from skewbox.model.structures.boxes import Floats
from skewbox.service.core.errors import OptionError, UnusableImageError

PIXEL_CRS = "pixel"

LONGITUDE_LATITUDE = "EPSG:4326"
_ELLIPSOID = pyproj.Geod(ellps="WGS84")

Mapping2d = Callable[[Floats, Floats], tuple[Floats, Floats]]


@functools.lru_cache(maxsize=64)
def _transformer(source: str, target: str) -> pyproj.Transformer:
    return pyproj.Transformer.from_crs(source, target, always_xy=True)


@functools.lru_cache(maxsize=64)
def _horizontal_kind(crs: str) -> str | None:
    """Says 'geographic' or 'projected', or None of a system with no place on the Earth."""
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
class Georeferencing:
    to_map: Mapping2d
    from_map: Mapping2d
    crs: str
    name: str

    def project(self, points: Floats, crs: str = LONGITUDE_LATITUDE) -> Floats:
        """Projects (..., 2) pixel positions into `crs`, with x or longitude first."""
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

    def to_pixels(self, points: Floats) -> Floats:
        """The pixel positions of (N, 2) longitudes and latitudes on or near the image."""
        x, y = _transformer(LONGITUDE_LATITUDE, self.crs).transform(*points.T)
        if is_in_degrees(self.crs):
            # The image may count longitudes past 180.
            own = self.to_map(np.zeros(1), np.zeros(1))[0]
            x = own + (x - own + 180) % 360 - 180
        pixels = np.column_stack(self.from_map(x, y))
        if not np.isfinite(pixels).all():
            raise UnusableImageError(f"the location of {self.name} cannot place the area to search")
        return pixels

    def measure(self, starts: Floats, ends: Floats) -> tuple[Floats, Floats]:
        """Metres on the ellipsoid, and degrees from true north, between (..., 2) positions."""
        starts, ends = np.moveaxis(self.project(np.stack([starts, ends])), -1, 1)
        azimuth, _, metres = _ELLIPSOID.inv(*starts, *ends)
        return np.asarray(metres), np.asarray(azimuth)

    def pixel_size(self, width: int, height: int) -> Floats:
        """Metres across and down the pixel at the image's centre."""
        centre = np.full((2, 2), [width / 2, height / 2])
        metres, _ = self.measure(centre - np.eye(2) / 2, centre + np.eye(2) / 2)
        if not (metres > 0).all():
            raise UnusableImageError(f"the location of {self.name} gives its pixels no size")
        return metres


def read_georeferencing(
    dataset: DatasetReader, name: str, height: float | None, stack: ExitStack
) -> tuple[Georeferencing | None, list[str]]:
    """The location that the file records, if any, and what a user should know about it."""
    points, points_crs = dataset.gcps
    affine = dataset.transform
    notes = [] if height is None else ["height was not used, since it is only for RPCs."]
    # A NITF's corners are rounded to tens of metres, and ignore the terrain.
    has_corners = dataset.driver == "NITF" and dataset.get_tag_item("NITF_ICORDS") in ("G", "D")
    has_corners = has_corners and not dataset.get_tag_item("GEOLOB", "TRE")
    if has_corners:
        notes.append("Positions are approximate: they come from the NITF's four corners.")
    if dataset.crs and not affine.is_identity and not (has_corners and dataset.rpcs):
        if affine.is_degenerate:
            raise UnusableImageError(f"the location of {name} gives its pixels no size")
        crs, mappings = (
            _resolve_local_crs(dataset.crs.to_wkt()),
            (_affine(affine), _affine(~affine)),
        )
    elif dataset.rpcs:
        # At GDAL's default height of zero, boxes on high ground would move by hundreds of metres.
        height = dataset.rpcs.height_off if height is None else height
        transformer = RPCTransformer(dataset.rpcs, RPC_PIXEL_ERROR_THRESHOLD=0.001)
        crs, mappings = LONGITUDE_LATITUDE, _both_ways(stack.enter_context(transformer), height)
        notes = [
            f"Positions are approximate: they come from RPCs, at a height of {height:.0f} m. "
            "Set height to that of the ground to improve them."
        ]
    elif points and points_crs:
        crs = _resolve_local_crs(points_crs.to_wkt())
        if is_in_degrees(crs) and np.ptp([point.x for point in points]) > 180:
            # The points may lie on both sides of the antimeridian.
            turned = [GroundControlPoint(p.row, p.col, p.x % 360, p.y, p.z) for p in points]
            points = turned if np.ptp([point.x for point in turned]) < 90 else points
        mappings = _both_ways(stack.enter_context(GCPTransformer(points)), 0.0)
    elif affine.is_identity and not points:
        return None, notes
    else:
        return None, [
            "The image has map coordinates but no coordinate system, so boxes are in pixels."
        ]
    if _horizontal_kind(crs) is None:
        return None, [
            "The image's coordinate system is not tied to the Earth, so boxes are in pixels."
        ]
    return Georeferencing(*mappings, crs, name), notes


@functools.lru_cache(maxsize=64)
def _resolve_local_crs(crs: str) -> str:
    """Replaces a local system that has only the name of a known one, as some writers leave it."""
    if _horizontal_kind(crs) is None:
        with suppress(ProjError):
            name = pyproj.CRS(crs).name
            # PROJ also matches names loosely, and takes other text for a definition.
            if re.fullmatch(r"[\w /()-]+", name) and (known := pyproj.CRS(name)).name == name:
                return known.to_wkt()
    return crs


def _affine(affine: Affine) -> Mapping2d:
    a, b, c, d, e, f = affine[:6]
    return lambda x, y: (a * x + b * y + c, d * x + e * y + f)


def _both_ways(
    transformer: GCPTransformer | RPCTransformer, height: float
) -> tuple[Mapping2d, Mapping2d]:
    return (
        lambda x, y: transformer.xy(y, x, np.full_like(x, height), offset="ul"),
        lambda x, y: transformer.rowcol(x, y, np.full_like(x, height), op=np.positive)[::-1],
    )
