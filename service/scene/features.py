"""Detections with their outlines and measurements, in the terms of the source image."""

from dataclasses import dataclass

import numpy as np

from skewbox.model.boxes import Floats, canonical, corners
from skewbox.model.detections import Detections
from skewbox.service.scene.view import View

PIXEL_CRS = "pixel"


@dataclass(frozen=True)
class Features:
    # In the source image's pixels.
    detections: Detections
    # (N, 4, 2) corners in the output's coordinate system.
    outlines: Floats
    # True metres, and degrees from true north. NaN where unknown.
    lengths: Floats
    widths: Floats
    azimuths: Floats


def locate(found: Detections, view: View, crs: str) -> Features:
    """Takes detections in the view's pixels to the source's, and onto the ground."""
    outlines: Floats = corners(found.boxes) * view.pixel_size
    # Midpoints of the sides: 3 to 1 is the long axis, and 0 to 2 the short one.
    middles = (outlines + np.roll(outlines, -1, axis=1)) / 2
    long_axis, short_axis = middles[:, 1] - middles[:, 3], middles[:, 2] - middles[:, 0]
    sides = np.hypot(*long_axis.T), np.hypot(*short_axis.T)
    angles = np.arctan2(long_axis[:, 1], long_axis[:, 0])
    boxes = canonical(np.column_stack([outlines.mean(axis=1), *sides, angles]))

    location = view.scene.location
    if location is None:
        lengths, widths = boxes[:, 2:4].T * (view.gsd or np.nan)
        azimuths = np.full(len(boxes), np.nan)
    else:
        metres, headings = location.measure(middles[:, [3, 0]], middles[:, [1, 2]])
        (along, across), (heading, cross_heading) = metres.T, headings.T
        lengths, widths = np.maximum(along, across), np.minimum(along, across)
        azimuths = np.where(along >= across, heading, cross_heading) % 180
        if crs != PIXEL_CRS:
            outlines = location.project(outlines, crs)
    return Features(
        Detections(boxes, found.scores, found.labels), outlines, lengths, widths, azimuths
    )
