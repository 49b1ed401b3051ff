"""Joins the detections of overlapping tiles and of coarser passes into one whole box an object."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import shapely

from skewbox.model.boxes import Flags, Floats, Ints, bounds, corners, enclosing_boxes
from skewbox.model.detections import Detections
from skewbox.model.nms import rotated_nms
from skewbox.service.scene.coarse import large_objects
from skewbox.service.scene.levels import Levels
from skewbox.service.scene.tiling import Tile

# Two tiles place an object a little differently, so each keeps those just past its core too.
_CORE_SLACK = 12.0
# A box this near a seam, in pixels or as a share of its length, may be a fragment.
_EDGE_PIXELS, _EDGE_SHARE = 3.0, 0.04
_FRAGMENT_RANK = 0.5
_FRAGMENT_MAX_COVER = 0.6
_STITCH_MIN_IOU = 0.5
# A box with more of itself than this inside a better one of its class is a part of that object.
_PART_MAX_COVER = 0.75

# One lowest score for all classes, or one for each.
Thresholds = float | Floats


@dataclass(frozen=True)
class Sightings:
    """Some tiles' share of the detections, in the coordinates of the whole."""

    found: Detections
    # For a box that a seam may have cut, its tile's left, top, right and bottom. Otherwise NaN.
    fragment_extents: Floats

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        extents = np.concatenate([np.empty((0, 4)), *(part.fragment_extents for part in parts)])
        return cls(Detections.join([part.found for part in parts]), extents)


def place(found: Detections, tile: Tile, min_score: Thresholds) -> Sightings:
    """Keeps what this tile sees best. Weak fragments stay, since they may complete a strong one."""
    start = np.array([tile.columns.start, tile.rows.start])
    end = np.array([tile.columns.end, tile.rows.end])
    core_start, core_end = np.array([tile.columns.core, tile.rows.core]).T
    found = replace(found, boxes=found.boxes + np.append(start, [0, 0, 0]))
    centres = found.boxes[:, :2]
    owned = (centres >= core_start - _CORE_SLACK) & (
        centres < np.minimum(core_end + _CORE_SLACK, end)
    )
    extents = bounds(found.boxes)
    margin = np.maximum(_EDGE_PIXELS, _EDGE_SHARE * found.boxes[:, 2:3])
    at_start = np.isfinite(core_start) & (extents[:, :2] < start + margin)
    at_end = np.isfinite(core_end) & (extents[:, 2:] > end - margin)
    cut = (at_start | at_end).any(axis=1)
    kept = owned.all(axis=1) & (cut | _scores_enough(found, min_score))
    return Sightings(found[kept], np.where(cut[kept, None], np.append(start, end), np.nan))


def merge(
    levels: Sequence[Sightings],
    *,
    min_score: Thresholds,
    max_iou: float,
    plan: Levels | None = None,
) -> Detections:
    """The objects of every level, finest first, in the finest one's pixels and best first.

    One level needs no `plan`.
    """
    found, cut = _stitched(levels[0], min_score)
    for level, sightings in enumerate(levels[1:], start=1):
        assert plan is not None
        coarse, coarse_cut = _stitched(sightings, min_score)
        coarse = replace(coarse, boxes=coarse.boxes * [*[plan.factors[level]] * 4, 1])
        large = large_objects(coarse, found, plan.factors[level - 1])
        large |= np.array(plan.first)[coarse.labels] == level
        found, cut = Detections.join([found, coarse[large]]), np.append(cut, coarse_cut[large])
    kept = rotated_nms(
        found.boxes,
        np.where(cut, _FRAGMENT_RANK, 1) * found.scores,
        found.labels,
        max_iou=max_iou,
        max_cover=np.where(cut, _FRAGMENT_MAX_COVER, _PART_MAX_COVER),
    )
    return found[kept[np.argsort(-found.scores[kept], kind="stable")]]


def _scores_enough(found: Detections, min_score: Thresholds) -> Flags:
    return found.scores >= (min_score[found.labels] if np.ndim(min_score) else min_score)  # type: ignore[index]


def _stitched(sightings: Sightings, min_score: Thresholds) -> tuple[Detections, Flags]:
    """One level's boxes, and which of them were cut by a seam."""
    cut = ~np.isnan(sightings.fragment_extents[:, 0])
    whole = sightings.found[~cut]
    joined = _stitch(sightings.found[cut], sightings.fragment_extents[cut])
    found = Detections.join([whole, joined[_scores_enough(joined, min_score)]])
    return found, np.arange(len(found)) >= len(whole)


def _stitch(fragments: Detections, extents: Floats) -> Detections:
    """Joins the fragments of each object that is longer than the overlap."""
    if len(fragments) < 2:
        return fragments
    outlines = shapely.polygons(corners(fragments.boxes))
    members = {index: [index] for index in range(len(fragments))}
    for first, second in _continuations(outlines, fragments.labels, extents).tolist():
        if members[first] is not members[second]:
            joined = members[first] + members[second]
            members.update(dict.fromkeys(joined, joined))

    groups = [group for index, group in members.items() if group[0] == index]
    stitched = fragments[
        np.array([max(group, key=lambda i: fragments.scores[i]) for group in groups])
    ]
    for box, group in zip(stitched.boxes, groups, strict=True):
        if len(group) > 1:
            envelope = shapely.oriented_envelope(shapely.multipolygons(outlines[group]))
            box[:] = enclosing_boxes(shapely.get_coordinates(envelope)[:4])[0]
    return stitched


def _continuations(outlines: np.ndarray, labels: Ints, extents: Floats) -> Ints:
    """(N, 2) pairs from different tiles that coincide in the area which both tiles see."""
    a, b = shapely.STRtree(outlines).query(outlines, predicate="intersects")
    shared_start = np.maximum(extents[a, :2], extents[b, :2])
    shared_end = np.minimum(extents[a, 2:], extents[b, 2:])
    neighbours = (extents[a] != extents[b]).any(axis=1) & (shared_start < shared_end).all(axis=1)
    chosen = (a < b) & (labels[a] == labels[b]) & neighbours
    a, b, shared = a[chosen], b[chosen], shapely.box(*shared_start[chosen].T, *shared_end[chosen].T)
    first, second = (
        shapely.intersection(outlines[a], shared),
        shapely.intersection(outlines[b], shared),
    )
    both = shapely.area(shapely.intersection(first, second))
    either = shapely.area(first) + shapely.area(second) - both
    return np.column_stack([a, b])[both > _STITCH_MIN_IOU * either]
