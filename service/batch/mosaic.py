"""Merges the answers of files that are parts of one picture, so that each object counts once.

Shares of area are the same in degrees as on the ground, so boxes are compared in degrees.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import shapely

from skewbox.model.structures.boxes import Floats, Ints, bounds, corners
from skewbox.model.structures.detections import Detections
from skewbox.service.geo.geometry import outlines_of, unwrap_rings
from skewbox.service.geo.georeferencing import LONGITUDE_LATITUDE, Georeferencing
from skewbox.service.inference.merging import box_round, group_pairs
from skewbox.service.inference.results import SceneResult, locate

# A box this near its file's edge, in pixels or as a share of its length, may be a fragment.
_EDGE_PIXELS, _EDGE_SHARE = 2.0, 0.03
# Fragments and files are grown by this many pixels, so that those which only meet overlap.
_REACH = 4.0
_SAME_CLASS_IOU, _ANY_CLASS_IOU, _FRAGMENT_COVER, _SEAM_COVER = 0.4, 0.6, 0.6, 0.7


@dataclass
class Edit:
    """What merging does to one file's objects, by their rows."""

    dropped: list[int] = field(default_factory=list)
    # The corners, in degrees, of all the fragments of an object that this file keeps.
    joined: dict[int, Floats] = field(default_factory=dict)

    def apply(self, result: SceneResult) -> SceneResult:
        found = result.detections
        wholes = [_join(found[row : row + 1], own, result) for row, own in self.joined.items()]
        rows = np.arange(len(found))
        rows[list(self.joined)] = len(found) + np.arange(len(wholes))
        return result.with_detections(
            Detections.join([found, *wholes])[np.delete(rows, self.dropped)]
        )


def plan_mosaic(
    footprints: Mapping[int, bytes], load: Callable[[int], SceneResult]
) -> dict[int, Edit]:
    """Loads one file's answer at a time, and keeps only the objects that reach another file."""
    if len(footprints) < 2:
        return {}
    keys, (frames, longitude) = list(footprints), outlines_of(list(footprints.values()))
    tree, reaches, parts = shapely.STRtree(frames), frames.copy(), []
    for file, key in enumerate(keys):
        result = load(key)
        metadata = result.metadata
        pixel = np.sqrt(frames[file].area / metadata.width / metadata.height)
        reaches[file] = frames[file].buffer(_REACH * pixel, join_style="mitre")
        parts.append(_near_others(result, file, tree, longitude))
    files, rows, scores, labels, cut, points, grown = map(np.concatenate, zip(*parts, strict=True))

    edits: dict[int, Edit] = defaultdict(Edit)
    # One file gives a group one member, so that a row of cars does not become one.
    for group in group_pairs(_pairs(files, labels, cut, points, grown, reaches), files):
        keeper = max(group, key=lambda member: (not cut[member], scores[member]))
        for member in set(group) - {keeper}:
            edits[keys[files[member]]].dropped.append(rows[member])
        if cut[keeper]:
            # The part of a box that overhangs its file is a guess, and another file saw that part.
            seen = shapely.intersection(shapely.polygons(points[group]), frames[files[group]])
            edits[keys[files[keeper]]].joined[rows[keeper]] = shapely.get_coordinates(seen)
    return dict(edits)


def _near_others(
    result: SceneResult, file: int, frames: shapely.STRtree, longitude: float
) -> tuple[np.ndarray, ...]:
    found, metadata = result.detections, result.metadata
    points, extents = unwrap_rings(found.columns["ground"], longitude), bounds(found.boxes)
    room = np.hstack([extents[:, :2], [metadata.width, metadata.height] - extents[:, 2:]])
    cut = room.min(axis=1) < np.maximum(_EDGE_PIXELS, _EDGE_SHARE * found.boxes[:, 2])
    # Each corner moves away from its neighbour along the length, and from that across the width.
    steps = (cut * 2 * _REACH)[:, None] / np.maximum(found.boxes[:, 2:4], 1)
    grown = points + steps[:, None, :1] * (points - points[:, [1, 0, 3, 2]])
    grown += steps[:, None, 1:] / 2 * (points - points[:, ::-1])
    objects, others = frames.query(shapely.polygons(grown), predicate="intersects")
    rows = np.unique(objects[others != file])
    kept = (column[rows] for column in (found.scores, found.labels, cut, points, grown))
    return np.full(len(rows), file), rows, *kept


def _pairs(
    files: Ints, labels: Ints, cut: np.ndarray, points: Floats, grown: Floats, frames: np.ndarray
) -> Ints:
    """Pairs, as (N, 2), the detections of one object in two files, likeliest first."""
    shapes, reaches = shapely.polygons(points), shapely.polygons(grown)
    a, b = shapely.STRtree(reaches).query(reaches, predicate="intersects")
    a, b = a[files[a] < files[b]], b[files[a] < files[b]]
    alike, areas = labels[a] == labels[b], shapely.area(shapes)
    shared = shapely.area(shapely.intersection(shapes[a], shapes[b]))
    similarity = shared / np.maximum(areas[a] + areas[b] - shared, 1e-30)
    same = similarity > np.where(alike, _SAME_CLASS_IOU, _ANY_CLASS_IOU)
    for side in (a, b):
        same |= alike & cut[side] & (shared > _FRAGMENT_COVER * areas[side])
    # Two fragments of one object coincide in the strip that both files see.
    ends = alike & cut[a] & cut[b] & ~same
    strips = shapely.intersection(frames[files[a[ends]]], frames[files[b[ends]]])
    first, second = (shapely.intersection(reaches[side[ends]], strips) for side in (a, b))
    both = shapely.area(shapely.intersection(first, second))
    similarity[ends] = both / np.maximum(shapely.area(first) + shapely.area(second) - both, 1e-30)
    same[ends] = both > _SEAM_COVER * np.minimum(shapely.area(first), shapely.area(second))
    return np.column_stack([a, b])[same][np.argsort(-similarity[same], kind="stable")]


def _join(kept: Detections, points: Floats, result: SceneResult) -> Detections:
    """One box round `points`. The kept fragment's own corners tie its pixels to the ground."""
    ground = kept.columns["ground"][0]
    ground, points = unwrap_rings(ground, ground[0, 0]), unwrap_rings(points, ground[0, 0])
    centre, middle = kept.boxes[0, :2], ground.mean(axis=0)
    to_degrees = np.linalg.lstsq(corners(kept.boxes)[0] - centre, ground - middle)[0]
    pixels = (points - middle) @ np.linalg.pinv(to_degrees) + centre

    def to_map(x: Floats, y: Floats) -> tuple[Floats, Floats]:
        longitudes, latitudes = ((np.column_stack([x, y]) - centre) @ to_degrees + middle).T
        return longitudes, latitudes

    place = Georeferencing(to_map, to_map, LONGITUDE_LATITUDE, "the mosaic")
    # Half of a hull or a wing points less truly than the whole, so the box is free to turn.
    return locate(replace(kept, boxes=box_round(pixels)[None]), place, result.metadata.crs)
