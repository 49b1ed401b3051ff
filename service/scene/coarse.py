"""What a coarser pass may add: objects that the finer one cut, or that are too large for it."""

import numpy as np
import shapely

from skewbox.model.boxes import Flags, Floats, corners
from skewbox.model.detections import Detections
from skewbox.model.overlap import paired_intersections

# In the finer pass's pixels. A shorter object is never cut, and a longer one is seldom found whole.
SHORTEST, TOO_LARGE = 96, 320
# A finer box is the more exact, so a coarse one must score clearly better to replace it.
RANK = 0.75


def large_objects(
    coarse: Detections, finer: Detections, cut: Flags, finer_pixel: int, min_score: float
) -> Floats:
    """For each coarse box, what its score counts for against finer boxes. Zero drops it."""
    lengths = coarse.boxes[:, 2] / finer_pixel
    candidates = np.flatnonzero((lengths > SHORTEST) & (coarse.scores >= min_score))
    worth = np.zeros(len(coarse))
    if not len(candidates):
        return worth
    large = finer.boxes[:, 2] > SHORTEST / 4 * finer_pixel
    finer, cut, boxes = finer[large], cut[large], coarse.boxes[candidates]
    index = shapely.STRtree(shapely.polygons(corners(boxes)))
    part, owner = index.query(shapely.polygons(corners(finer.boxes)))
    same = finer.labels[part] == coarse.labels[candidates][owner]
    part, owner = part[same], owner[same]
    shared = paired_intersections(finer.boxes[part], boxes[owner])
    inside = shared > 0.5 * finer.boxes[part, 2:4].prod(axis=1)

    # From afar, a row of boats or lorries can look like one. Its members are much narrower.
    narrow = inside & (finer.boxes[part, 3] < 0.55 * boxes[owner, 3])
    narrow &= finer.scores[part] > 0.7 * coarse.scores[candidates][owner]
    is_crowd = np.bincount(owner, shared * narrow, len(boxes)) > 0.4 * boxes[:, 2:4].prod(axis=1)
    was_cut = np.bincount(owner, inside & cut[part], len(boxes)) > 0
    too_large = lengths[candidates] > TOO_LARGE
    worth[candidates] = np.select([is_crowd, too_large, was_cut], [0, 1, RANK])
    return worth
