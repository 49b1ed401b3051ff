"""Merges the answers of files that are parts of one picture, so that each object counts once.

Shares of area are the same in degrees as on the ground, so boxes are compared in degrees.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import shapely

from skewbox.model.boxes import Floats, Ints, bounds, corners, enclosing_boxes
from skewbox.model.detections import Detections
from skewbox.service.scene.features import PIXEL_CRS, Features
from skewbox.service.scene.footprints import about, outlines_of
from skewbox.service.scene.location import LONGITUDE_LATITUDE, Location
from skewbox.service.scene.pipeline import Answer
from skewbox.service.scene.scene import Scene

# A box this near its file's edge, in pixels or as a share of its length, may be a fragment.
_EDGE_PIXELS, _EDGE_SHARE = 2.0, 0.03
# Fragments and files are grown by this many pixels, so that those which only meet overlap.
_REACH = 4.0
_SAME_CLASS_IOU, _ANY_CLASS_IOU, _FRAGMENT_COVER, _SEAM_COVER = 0.4, 0.6, 0.6, 0.7


@dataclass(frozen=True)
class Piece:
    answer: Answer
    # (N, 4, 2) longitudes and latitudes of the boxes' corners. Only a mosaic needs them.
    ground: Floats | None = None


def place_piece(answer: Answer, scene: Scene) -> Piece:
    outlines = corners(answer.features.detections.boxes)
    return Piece(answer, scene.location.project(outlines) if scene.location else None)


@dataclass
class Edit:
    """What merging does to one file's objects, by their rows."""

    dropped: list[int] = field(default_factory=list)
    # The corners, in degrees, of all the fragments of an object that this file keeps.
    joined: dict[int, Floats] = field(default_factory=dict)

    def apply(self, piece: Piece) -> Piece:
        answer, old = piece.answer, piece.answer.features
        assert piece.ground is not None
        columns = [column.copy() for column in _columns(old)]
        for row, points in self.joined.items():
            whole = _join(old.detections[row : row + 1], piece.ground[row], points, answer)
            for column, value in zip(columns, _columns(whole), strict=True):
                column[row] = value[0]
        boxes, scores, labels, *rest = (np.delete(c, self.dropped, axis=0) for c in columns)
        counts = zip(answer.classes, np.bincount(labels).tolist(), strict=False)
        metadata = answer.metadata.model_copy(update={"counts": {k: n for k, n in counts if n}})
        features = Features(Detections(boxes, scores, labels), *rest)
        return Piece(replace(answer, features=features, metadata=metadata))


def plan_mosaic(footprints: Mapping[int, bytes], load: Callable[[int], Piece]) -> dict[int, Edit]:
    """Loads one file's answer at a time, and keeps only the objects that reach another file."""
    if len(footprints) < 2:
        return {}
    keys, (frames, longitude) = list(footprints), outlines_of(list(footprints.values()))
    tree, reaches, parts = shapely.STRtree(frames), frames.copy(), []
    for file, key in enumerate(keys):
        piece = load(key)
        metadata = piece.answer.metadata
        pixel = np.sqrt(frames[file].area / metadata.width / metadata.height)
        reaches[file] = frames[file].buffer(_REACH * pixel, join_style="mitre")
        parts.append(_near_others(piece, file, tree, longitude))
    files, rows, scores, labels, cut, points, grown = map(np.concatenate, zip(*parts, strict=True))

    edits: dict[int, Edit] = defaultdict(Edit)
    for group in _groups(_pairs(files, labels, cut, points, grown, reaches), files):
        keeper = max(group, key=lambda member: (not cut[member], scores[member]))
        for member in set(group) - {keeper}:
            edits[keys[files[member]]].dropped.append(rows[member])
        if cut[keeper]:
            # The part of a box that overhangs its file is a guess, and another file saw that part.
            seen = shapely.intersection(shapely.polygons(points[group]), frames[files[group]])
            edits[keys[files[keeper]]].joined[rows[keeper]] = shapely.get_coordinates(seen)
    return dict(edits)


def _near_others(
    piece: Piece, file: int, frames: shapely.STRtree, longitude: float
) -> tuple[np.ndarray, ...]:
    found, metadata = piece.answer.features.detections, piece.answer.metadata
    assert piece.ground is not None
    points, extents = about(piece.ground, longitude), bounds(found.boxes)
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
    """(N, 2) sightings of one object in two files, likeliest first."""
    shapes, reaches = shapely.polygons(points), shapely.polygons(grown)
    a, b = shapely.STRtree(reaches).query(reaches, predicate="intersects")
    a, b = a[files[a] < files[b]], b[files[a] < files[b]]
    alike, areas = labels[a] == labels[b], shapely.area(shapes)
    shared = shapely.area(shapely.intersection(shapes[a], shapes[b]))
    likeness = shared / np.maximum(areas[a] + areas[b] - shared, 1e-30)
    same = likeness > np.where(alike, _SAME_CLASS_IOU, _ANY_CLASS_IOU)
    for side in (a, b):
        same |= alike & cut[side] & (shared > _FRAGMENT_COVER * areas[side])
    # Two fragments of one object coincide in the strip that both files see.
    ends = alike & cut[a] & cut[b] & ~same
    strips = shapely.intersection(frames[files[a[ends]]], frames[files[b[ends]]])
    first, second = (shapely.intersection(reaches[side[ends]], strips) for side in (a, b))
    both = shapely.area(shapely.intersection(first, second))
    likeness[ends] = both / np.maximum(shapely.area(first) + shapely.area(second) - both, 1e-30)
    same[ends] = both > _SEAM_COVER * np.minimum(shapely.area(first), shapely.area(second))
    return np.column_stack([a, b])[same][np.argsort(-likeness[same], kind="stable")]


def _groups(pairs: Ints, files: Ints) -> list[list[int]]:
    """No group has two objects of one file, so that a row of cars does not become one."""
    groups: dict[int, list[int]] = {}
    for a, b in pairs.tolist():
        first, second = groups.get(a, [a]), groups.get(b, [b])
        if first is not second and set(files[first]).isdisjoint(files[second]):
            groups.update(dict.fromkeys(joined := first + second, joined))
    return [group for member, group in groups.items() if group[0] == member]


def _join(kept: Detections, ground: Floats, points: Floats, answer: Answer) -> Features:
    """One box round `points`. The kept fragment's own corners tie its pixels to the ground."""
    ground, points = about(ground, ground[0, 0]), about(points, ground[0, 0])
    centre, middle = kept.boxes[0, :2], ground.mean(axis=0)
    to_degrees = np.linalg.lstsq(corners(kept.boxes)[0] - centre, ground - middle)[0]
    pixels = (points - middle) @ np.linalg.pinv(to_degrees) + centre
    # Half of a hull or a wing points less truly than the whole, so the envelope is free to turn.
    envelope = shapely.get_coordinates(shapely.oriented_envelope(shapely.multipoints(pixels)))

    def to_map(x: Floats, y: Floats) -> tuple[Floats, Floats]:
        longitudes, latitudes = ((np.column_stack([x, y]) - centre) @ to_degrees + middle).T
        return longitudes, latitudes

    location = Location(to_map, to_map, LONGITUDE_LATITUDE, "the mosaic")
    whole = replace(kept, boxes=enclosing_boxes(envelope[:4]))
    outlines = corners(whole.boxes)
    middles = (outlines + np.roll(outlines, -1, axis=1)) / 2
    along, heading = location.measure(middles[:, 3], middles[:, 1])
    across, cross_heading = location.measure(middles[:, 0], middles[:, 2])
    if answer.metadata.crs != PIXEL_CRS:
        outlines = location.project(outlines, answer.metadata.crs)
    azimuths = np.where(along >= across, heading, cross_heading) % 180
    return Features(whole, outlines, np.maximum(along, across), np.minimum(along, across), azimuths)


def _columns(features: Features) -> list[np.ndarray]:
    found = features.detections
    measured = features.lengths, features.widths, features.azimuths
    return [found.boxes, found.scores, found.labels, features.outlines, *measured]
