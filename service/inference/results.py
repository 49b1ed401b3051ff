"""A scene's result: its detections in the source's terms, measured on the ground, and metadata."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from pydantic import BaseModel, Field

from skewbox.model.structures.boxes import Floats, canonical, corners
from skewbox.model.structures.detections import Detections
from skewbox.service.geo.georeferencing import PIXEL_CRS, Georeferencing

# The shape of one object's value in each column of a result, in the order that they are stored.
COLUMNS: dict[str, tuple[int, ...]] = {
    # The corners in the output's coordinate system.
    "outline": (4, 2),
    # True metres, and degrees from true north. NaN where unknown.
    "length_m": (),
    "width_m": (),
    "azimuth": (),
    # The corners' longitudes and latitudes. Only a located part of a mosaic has them.
    "ground": (4, 2),
}


class Metadata(BaseModel):
    crs: str = Field(description="The geometry's system: an EPSG code, or pixel")
    model: str
    backend: str
    precision: str
    width: int = Field(description="The source image's width, in pixels")
    height: int
    bands: tuple[int, ...] = Field(description="The bands that the model saw, from 1")
    rescale: tuple[float, ...] | None = Field(description="The values mapped onto 0 and 255")
    scale: float = Field(description="The factor by which the image was enlarged")
    gsd_m: float | None = Field(description="Metres a pixel of the source image")
    min_score: float = Field(description="The lowest threshold of the classes searched for")
    tiles: int = Field(description="The tiles that the model ran on. Blank ones are skipped")
    counts: dict[str, int] = Field(description="The number of objects, by class")
    unseen_classes: list[str] = Field(
        [], description="Classes too small to see in this image, whatever `counts` says"
    )
    seconds: float
    warnings: list[str] = Field(description="Notes on whatever limits this answer")


@dataclass(frozen=True)
class SceneResult:
    """The objects in one image, in its pixels and with the `COLUMNS`."""

    detections: Detections
    classes: tuple[str, ...]
    metadata: Metadata
    # Where the image lies on the ground, if anywhere.
    footprint: bytes | None = None

    def with_detections(self, found: Detections) -> Self:
        """Replaces the objects, and counts them again."""
        metadata = self.metadata.model_copy(update={"counts": count_by_class(found, self.classes)})
        return replace(self, detections=found, metadata=metadata)


def count_by_class(found: Detections, classes: Sequence[str]) -> dict[str, int]:
    counts = zip(classes, np.bincount(found.labels).tolist(), strict=False)
    return {name: count for name, count in counts if count}


def locate(
    found: Detections,
    place: Georeferencing | None,
    crs: str,
    *,
    pixel_size: ArrayLike = 1.0,
    gsd: float | None = None,
) -> Detections:
    """Takes boxes from resampled pixels to the source's, and adds their measures on the ground."""
    outlines: Floats = corners(found.boxes) * np.asarray(pixel_size)
    # Midpoints of the sides: 3 to 1 is the long axis, and 0 to 2 the short one.
    middles = (outlines + np.roll(outlines, -1, axis=1)) / 2
    long_axis, short_axis = middles[:, 1] - middles[:, 3], middles[:, 2] - middles[:, 0]
    sides = np.hypot(*long_axis.T), np.hypot(*short_axis.T)
    angles = np.arctan2(long_axis[:, 1], long_axis[:, 0])
    boxes = canonical(np.column_stack([outlines.mean(axis=1), *sides, angles]))
    if place is None:
        lengths, widths = boxes[:, 2:4].T * (gsd or np.nan)
        azimuths = np.full(len(boxes), np.nan)
    else:
        metres, headings = place.measure(middles[:, [3, 0]], middles[:, [1, 2]])
        (along, across), (heading, cross_heading) = metres.T, headings.T
        lengths, widths = np.maximum(along, across), np.minimum(along, across)
        azimuths = np.where(along >= across, heading, cross_heading) % 180
        if crs != PIXEL_CRS:
            outlines = place.project(outlines, crs)
    return replace(found, boxes=boxes).with_columns(
        outline=outlines, length_m=lengths, width_m=widths, azimuth=azimuths
    )
