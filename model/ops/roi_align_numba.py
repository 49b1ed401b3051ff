"""Rotated RoIAlign for serving on a CPU. `ops/roi_align.py` defines it, and is its reference.

As stock ONNX operators it takes several times as long, since each step is a pass over the samples.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import njit

from skewbox.model.config import BACKBONE_STRIDES, DetectorConfig
from skewbox.model.structures.boxes import Floats, Ints


class RoiGrid(NamedTuple):
    """Where an RoI is sampled. Each level has twice the stride of the one before."""

    finest_stride: int
    levels: int
    size: int
    samples: int
    finest_size: float
    pixel_shift: float

    def pooled_shape(self, table: Any, rois: Any) -> tuple[int, ...]:
        return *rois.shape[:2], self.size**2, table.shape[2]

    def as_arguments(self) -> tuple[list[int], list[float]]:
        """Converts it to types that a torch op accepts."""
        return list(self[:4]), list(self[4:])


def pool_rois(table: Floats, rois: Floats, tile_shape: Ints, config: DetectorConfig) -> Floats:
    """Pools (R, cells, C) features of (R, 5) RoIs, from one tile's (positions, C) table."""
    windows = np.array(rois, np.float32)
    windows[:, 2:4] = windows[:, 2:4] * config.roi_growth + config.roi_padding
    octaves = np.log2(np.sqrt(windows[:, 2] * windows[:, 3]) / config.roi_finest_size + 1e-6)
    levels = np.nan_to_num(np.floor(octaves)).clip(0, len(BACKBONE_STRIDES) - 1).astype(np.int64)
    strides = np.array(BACKBONE_STRIDES)
    heights, widths = -(-tile_shape[:, None] // strides)
    maps = np.column_stack([np.cumsum(heights * widths) - heights * widths, heights, widths])
    windows[:, :4] /= strides[levels, None]
    windows[:, :2] -= config.roi_pixel_shift
    pooled = np.zeros((len(rois), config.roi_size**2, table.shape[1]), np.float32)
    _pool(table, windows, maps[levels], config.roi_size, config.roi_samples, pooled)
    return pooled


@njit(cache=True, nogil=True, fastmath={"contract"})
def _pool(
    table: Floats, windows: Floats, maps: Ints, size: int, samples: int, pooled: Floats
) -> None:
    """Samples each window into `pooled`.

    Windows are in their own map's cells. `maps` holds its first row, height and width.
    """
    points, share = size * samples, 1 / samples**2
    for roi in range(len(windows)):
        cx, cy, w, h, angle = windows[roi]
        start, height, width = maps[roi]
        cos, sin = math.cos(angle), math.sin(angle)
        for row in range(points):
            across = ((row + 0.5) / points - 0.5) * h
            for column in range(points):
                along = ((column + 0.5) / points - 0.5) * w
                x, y = cx + along * cos - across * sin, cy + along * sin + across * cos
                if not (-1 <= x <= width and -1 <= y <= height):
                    continue
                x, y = min(max(x, 0), width - 1), min(max(y, 0), height - 1)
                left, top = int(x), int(y)
                right, bottom = min(left + 1, width - 1), min(top + 1, height - 1)
                x, y = x - left, y - top
                # Unsigned indices need no check for wrapping, which lets the loop vectorise.
                a, b = np.uintp(start + top * width + left), np.uintp(start + top * width + right)
                c, d = a + np.uintp((bottom - top) * width), b + np.uintp((bottom - top) * width)
                of_a, of_b = np.float32(share * (1 - x) * (1 - y)), np.float32(share * x * (1 - y))
                of_c, of_d = np.float32(share * (1 - x) * y), np.float32(share * x * y)
                cell = np.uintp(row // samples * size + column // samples)
                for k in range(table.shape[1]):
                    upper = of_a * table[a, k] + of_b * table[b, k]
                    pooled[roi, cell, k] += upper + of_c * table[c, k] + of_d * table[d, k]
