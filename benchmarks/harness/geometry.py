"""Boxes by way of shapely, as a reference that shares no code with the product."""

import numpy as np
import shapely
from shapely import affinity


def polygon(box):
    cx, cy, w, h, angle = box
    upright = shapely.box(cx - w / 2, cy - h / 2, cx + w / 2, cy + h / 2)
    return affinity.rotate(upright, angle, origin=(cx, cy), use_radians=True)


def iou(first, second):
    a, b = polygon(first), polygon(second)
    shared = a.intersection(b).area
    return shared / (a.area + b.area - shared)


def random_boxes(seed, count, extent=100.0, sides=(2.0, 60.0)):
    rng = np.random.default_rng(seed)
    lengths = np.sort(rng.uniform(*sides, (count, 2)))[:, ::-1]
    angles = rng.uniform(-np.pi / 2, np.pi / 2, count)
    return np.column_stack([rng.uniform(0, extent, (count, 2)), lengths, angles])


def feature_boxes(collection):
    names = ("x_px", "y_px", "length_px", "width_px", "angle_deg")
    rows = [[feature["properties"][name] for name in names] for feature in collection["features"]]
    return np.reshape(rows, (-1, 5)) * [1, 1, 1, 1, np.pi / 180]


def matched_share(expected, found, min_iou):
    """The share of `expected` boxes that some box of `found` overlaps by `min_iou`."""
    tree = shapely.STRtree([polygon(box) for box in found])
    return np.mean(
        [any(iou(box, found[i]) >= min_iou for i in tree.query(polygon(box))) for box in expected]
    )
