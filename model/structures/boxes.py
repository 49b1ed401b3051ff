"""The one box convention, and conversions to and from it.

A box is ``(cx, cy, w, h, θ)`` in pixels, with ``w ≥ h`` and θ in [−π/2, π/2). The origin is the
top-left corner of the top-left pixel and y points down, so a positive θ turns clockwise on screen::

    (0, 0) ──────────────▶ x
      │     ● ─ ─ ─ ─ ─
      │      ╲  θ
      │       ╲
      ▼        ◢  long axis, (cos θ, sin θ)
      y
"""

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.floating]
Ints = NDArray[np.integer]
Flags = NDArray[np.bool_]
Pixels = NDArray[np.uint8]

_CORNER_SIGNS = np.array([[-1.0, -1.0], [1.0, -1.0], [1.0, 1.0], [-1.0, 1.0]])


def as_boxes(boxes: ArrayLike) -> Floats:
    """A contiguous float64 (N, 5) array."""
    return np.ascontiguousarray(boxes, dtype=np.float64).reshape(-1, 5)


def canonical(boxes: ArrayLike) -> Floats:
    """The same rectangles, with the long side first and the angle in range."""
    cx, cy, w, h, angle = as_boxes(boxes).T
    turned = np.where(w < h, angle + np.pi, angle + np.pi / 2) % np.pi
    # A tiny negative angle rounds up to exactly π under the remainder.
    turned[turned >= np.pi] = 0.0
    return np.stack([cx, cy, np.maximum(w, h), np.minimum(w, h), turned - np.pi / 2], axis=1)


def corners(boxes: ArrayLike) -> Floats:
    """Returns (N, 4, 2) corners, clockwise on screen. The first edge is a long side."""
    cx, cy, w, h, angle = as_boxes(boxes).T
    cos, sin = np.cos(angle)[:, None], np.sin(angle)[:, None]
    along = _CORNER_SIGNS[:, 0] * w[:, None] / 2
    across = _CORNER_SIGNS[:, 1] * h[:, None] / 2
    x = cx[:, None] + along * cos - across * sin
    y = cy[:, None] + along * sin + across * cos
    return np.stack([x, y], axis=2)


def enclosing_boxes(quadrilaterals: ArrayLike) -> Floats:
    """The smallest rectangle round each of (N, 4, 2) points, given in any order."""
    points = np.asarray(quadrilaterals, dtype=np.float64).reshape(-1, 4, 2)
    first, second = np.triu_indices(4, k=1)
    chords = points[:, second] - points[:, first]
    # The smallest rectangle lies along an edge of the hull, and every such edge is a chord.
    angles = np.arctan2(chords[..., 1], chords[..., 0])
    cos, sin = np.cos(angles)[..., None], np.sin(angles)[..., None]
    x, y = points[:, None, :, 0], points[:, None, :, 1]
    frame = np.stack([x * cos + y * sin, y * cos - x * sin], axis=2)
    low, high = frame.min(axis=3), frame.max(axis=3)
    best = np.arange(len(points)), (high - low).prod(axis=2).argmin(axis=1)
    (u, v), (w, h), angle = ((low + high)[best] / 2).T, (high - low)[best].T, angles[best]
    cx, cy = u * np.cos(angle) - v * np.sin(angle), u * np.sin(angle) + v * np.cos(angle)
    return canonical(np.stack([cx, cy, w, h, angle], axis=1))


def upright_hulls(boxes: ArrayLike) -> Floats:
    """The upright rectangle round each box, as ``(cx, cy, width, height, 0)``."""
    cx, cy, w, h, angle = as_boxes(boxes).T
    cos, sin = np.abs(np.cos(angle)), np.abs(np.sin(angle))
    return np.stack([cx, cy, w * cos + h * sin, w * sin + h * cos, np.zeros_like(cx)], axis=1)


def bounds(boxes: ArrayLike) -> Floats:
    """Returns the (N, 4) left, top, right and bottom of each box."""
    hulls = upright_hulls(boxes)
    return np.hstack([hulls[:, :2] - hulls[:, 2:4] / 2, hulls[:, :2] + hulls[:, 2:4] / 2])
