"""What a coarser pass may add: objects that a seam can cut, or that are too large to find whole."""

import numpy as np
import shapely

from skewbox.model.boxes import Flags, corners
from skewbox.model.detections import Detections
from skewbox.model.overlap import paired_intersections

# In the finer pass's pixels. That pass is the better judge of anything shorter.
SHORTEST_LARGE_OBJECT = 160


def large_objects(coarse: Detections, finer: Detections, finer_pixel: int) -> Flags:
    """Which coarse boxes to keep. Both sets are in the finest pixels."""
    kept = coarse.boxes[:, 2] > SHORTEST_LARGE_OBJECT * finer_pixel
    if kept.any():
        kept[kept] = ~_are_crowds(
            coarse[kept], finer[finer.boxes[:, 2] > SHORTEST_LARGE_OBJECT / 8]
        )
    return kept


def _are_crowds(coarse: Detections, finer: Detections) -> Flags:
    """From afar, a row of boats or lorries can look like one. Its members are much narrower."""
    index = shapely.STRtree(shapely.polygons(corners(coarse.boxes)))
    members, owners = index.query(shapely.polygons(corners(finer.boxes)))
    member, owner = finer[members], coarse[owners]
    shared = paired_intersections(member.boxes, owner.boxes)
    belongs = (
        (member.labels == owner.labels)
        & (shared > 0.5 * member.boxes[:, 2:4].prod(axis=1))
        & (member.boxes[:, 3] < 0.55 * owner.boxes[:, 3])
        & (member.scores > 0.7 * owner.scores)
    )
    covered = np.bincount(owners, shared * belongs, len(coarse))
    return covered > 0.4 * coarse.boxes[:, 2:4].prod(axis=1)
