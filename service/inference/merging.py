"""Merges the detections of overlapping tiles and of coarser levels into one box for each object."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import shapely

from skewbox.model.engine.metrics import best_overlaps
from skewbox.model.structures.boxes import Flags, Floats, Ints, bounds, corners, enclosing_boxes
from skewbox.model.structures.detections import Detections
from skewbox.model.structures.iou import paired_intersections
from skewbox.model.structures.nms import rotated_nms
from skewbox.service.inference.scales import SHORTEST_LARGE_OBJECT
from skewbox.service.inference.tiling import REDUCTION, Tile

# Two tiles place an object a little differently, so each keeps those just past its core too.
_CORE_SLACK = 12.0
# A box this near a seam, in pixels or as a share of its length, may be a fragment.
_EDGE_PIXELS, _EDGE_SHARE = 3.0, 0.04
_FRAGMENT_RANK = 0.5
_FRAGMENT_MAX_COVER = 0.6
_STITCH_MIN_IOU = 0.5
# A box with more of itself than this inside a better one of its class is a part of that object.
_PART_MAX_COVER = 0.75
# A large box that the next level also finds, by this IoU, loses this share of its doubt at most.
_AGREEMENT_IOU, _AGREEMENT_GAIN = 0.5, 0.5

# One lowest score for all classes, or one for each.
Thresholds = float | Floats


def large_objects(coarse: Detections, finer: Detections, finer_pixel: int) -> Flags:
    """Which coarse boxes to keep. Both sets are in the finest pixels."""
    kept = coarse.boxes[:, 2] > SHORTEST_LARGE_OBJECT * finer_pixel
    if kept.any():
        kept[kept] = ~_are_crowds(
            coarse[kept], finer[finer.boxes[:, 2] > SHORTEST_LARGE_OBJECT / 8]
        )
    return kept


def _are_crowds(coarse: Detections, finer: Detections) -> Flags:
    """Flags coarse boxes that are really a row of much narrower boats or lorries."""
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


def join_tiles(parts: Sequence[Detections]) -> Detections:
    """Concatenates what `place` gives, which may be nothing."""
    return Detections.join([Detections.join([]).with_columns(cut_by=np.empty((0, 4))), *parts])


def place(found: Detections, tile: Tile, min_score: Thresholds, level: int = 0) -> Detections:
    """Moves a tile's detections to its level's pixels, and keeps those that it sees best.

    Weak fragments stay, since they may complete a strong one, and so do weak large boxes, which
    another level may confirm. For a box that a seam may have cut, the column `cut_by` holds the
    tile's left, top, right and bottom, and otherwise NaN.
    """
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
    is_large = found.boxes[:, 2] * REDUCTION**level > SHORTEST_LARGE_OBJECT
    kept = owned.all(axis=1) & (cut | is_large | _scores_enough(found, min_score))
    return found[kept].with_columns(cut_by=np.where(cut[kept, None], np.append(start, end), np.nan))


def merge(
    levels: Sequence[Detections],
    *,
    min_score: Thresholds,
    max_iou: float,
    first_levels: Sequence[int] = (),
) -> Detections:
    """Merges the levels, finest first, into objects in the finest one's pixels, best first.

    A coarser level adds the classes whose one of `first_levels` it is, and others' large objects.
    """
    stitched = [_stitched(placed, REDUCTION**level) for level, placed in enumerate(levels)]
    found, cut = Detections.join([]), np.zeros(0, bool)
    for level, (own, own_cut) in enumerate(stitched):
        own = _confirmed(
            own, [stitched[i][0] for i in (level - 1, level + 1) if 0 <= i < len(levels)]
        )
        strong = _scores_enough(own, min_score)
        own, own_cut = own[strong], own_cut[strong]
        if level:
            added = large_objects(own, found, REDUCTION ** (level - 1))
            added |= np.array(first_levels)[own.labels] == level
            own, own_cut = own[added], own_cut[added]
        found, cut = Detections.join([found, own]), np.append(cut, own_cut)
    kept = rotated_nms(
        found.boxes,
        np.where(cut, _FRAGMENT_RANK, 1) * found.scores,
        found.labels,
        max_iou=max_iou,
        max_cover=np.where(cut, _FRAGMENT_MAX_COVER, _PART_MAX_COVER),
    )
    return found[kept[np.argsort(-found.scores[kept], kind="stable")]]


def _confirmed(found: Detections, neighbours: Sequence[Detections]) -> Detections:
    """Raises the score of each large box that a neighbouring level finds too."""
    rows = np.flatnonzero(found.boxes[:, 2] > SHORTEST_LARGE_OBJECT)
    if not (len(rows) and neighbours):
        return found
    others = Detections.join([own[own.boxes[:, 2] > SHORTEST_LARGE_OBJECT] for own in neighbours])
    ious, nearest = best_overlaps(found[rows], others)
    rows, nearest = rows[ious > _AGREEMENT_IOU], nearest[ious > _AGREEMENT_IOU]
    scores = found.scores.copy()
    both = np.minimum(scores[rows], others.scores[nearest])
    scores[rows] += _AGREEMENT_GAIN * both * (1 - scores[rows])
    return replace(found, scores=scores)


def _scores_enough(found: Detections, min_score: Thresholds) -> Flags:
    return found.scores >= (
        min_score[found.labels] if isinstance(min_score, np.ndarray) else min_score
    )


def _stitched(placed: Detections, factor: int) -> tuple[Detections, Flags]:
    """Returns one level's boxes in the first one's pixels, and which were cut by a seam."""
    extents, found = placed.columns["cut_by"], replace(placed, columns={})
    cut = ~np.isnan(extents[:, 0])
    whole, joined = found[~cut], _stitch(found[cut], extents[cut])
    found = Detections.join([whole, joined])
    return replace(found, boxes=found.boxes * [*[factor] * 4, 1]), np.arange(len(found)) >= len(
        whole
    )


def _stitch(fragments: Detections, extents: Floats) -> Detections:
    """Joins the fragments of each object that is longer than the overlap."""
    if len(fragments) < 2:
        return fragments
    points = corners(fragments.boxes)
    stitched, kept = fragments[np.arange(len(fragments))], np.ones(len(fragments), bool)
    for group in group_pairs(_continuations(shapely.polygons(points), fragments.labels, extents)):
        best = max(group, key=lambda i: fragments.scores[i])
        kept[group], kept[best] = False, True
        stitched.boxes[best] = box_round(points[group].reshape(-1, 2))
    return stitched[kept]


def group_pairs(pairs: Ints, origins: Ints | None = None) -> list[list[int]]:
    """Chains (N, 2) pairs into groups, in order. No group takes two members of one origin."""
    groups: dict[int, list[int]] = {}
    for a, b in pairs.tolist():
        first, second = groups.get(a, [a]), groups.get(b, [b])
        is_apart = origins is None or set(origins[first]).isdisjoint(origins[second])
        if first is not second and is_apart:
            groups.update(dict.fromkeys(joined := first + second, joined))
    return [group for member, group in groups.items() if group[0] == member]


def box_round(points: Floats) -> Floats:
    """Returns the smallest box, at any angle, round (N, 2) points."""
    envelope = shapely.oriented_envelope(shapely.multipoints(points))
    return enclosing_boxes(shapely.get_coordinates(envelope)[:4])[0]


def _continuations(outlines: np.ndarray, labels: Ints, extents: Floats) -> Ints:
    """Pairs, as (N, 2), fragments that coincide in the area which both of their tiles see."""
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
