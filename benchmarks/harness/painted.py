"""Generated scenes of painted rectangles, and a runtime that finds them without a network.

Since it is exact within a tile, any error in an answer comes from reading, tiling or merging.
"""

import json

import cv2
import numpy as np
import rasterio
import shapely

from harness.geometry import polygon
from skewbox.export.runtimes.base import TileResult
from skewbox.model.config import PRESETS
from skewbox.model.store.card import ModelCard
from skewbox.model.structures.boxes import canonical
from skewbox.model.structures.detections import Detections
from skewbox.service.inference.options import DetectOptions
from skewbox.service.inference.pipeline import detect
from skewbox.service.io.sources import Source
from skewbox.service.writers import write_result

# Ships are red and planes are blue, so swapped bands swap the classes.
CLASSES = ("ship", "plane")
_CHANNELS = (0, 2)


def paint(width, height, ships=(), planes=(), seed=0):
    pixels = np.random.default_rng(seed).integers(20, 60, (height, width, 3), dtype=np.uint8)
    for boxes, channel in zip((ships, planes), _CHANNELS, strict=True):
        for shape in map(polygon, boxes):
            left, top, right, bottom = np.clip(shape.bounds, 0, [width - 1, height - 1] * 2)
            rows, columns = np.mgrid[int(top) : int(bottom) + 1, int(left) : int(right) + 1]
            inside = shapely.contains_xy(shape, columns + 0.5, rows + 0.5)
            pixels[rows[inside], columns[inside], channel] = 240
    return pixels


class PaintRuntime:
    backend, precision, streams, batch_size = "paint", "fp32", 2, 2

    warnings = ()

    def __init__(self, cap=10_000):
        self.cap = cap
        self.card = ModelCard(
            name="paint",
            preset="nano",
            classes=CLASSES,
            detector=PRESETS["nano"],
            gsd_range_m=(0.1, 1.0),
            training_data="none",
            licence="none",
        )

    def detect(self, tiles):
        assert tiles.dtype == np.uint8
        assert set(tiles.shape[1:3]) <= set(self.card.tile_sides)
        return [self._find(tile) for tile in tiles]

    def _find(self, tile):
        boxes, labels = [], []
        for label, channel in enumerate(_CHANNELS):
            mask = (tile[..., channel].astype(int) - tile[..., 1] > 90).astype(np.uint8)
            for outline in cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]:
                (x, y), (w, h), degrees = cv2.minAreaRect(outline)
                # The outline runs through pixel centres, which lie further in on an upright side.
                rim = np.cos(np.radians(2 * degrees)) ** 20
                boxes.append(
                    (x + 0.5, y + 0.5, max(w + rim, 1), max(h + rim, 1), np.radians(degrees))
                )
                labels.append(label)
        boxes = canonical(boxes)
        # Scores vary with position and not with size, so a fragment can outscore its whole.
        found = Detections(boxes, 0.7 + boxes[:, 0] % 7 / 28, np.array(labels, dtype=np.int64))
        return TileResult(found[: self.cap], crowded=len(found) > self.cap)


def write_raster(path, pixels, *, tags=None, names=None, mask=None, driver="GTiff", **profile):
    """Writes (H, W, bands) pixels, with colour `tags` and band `names` if given."""
    height, width, count = pixels.shape
    profile |= {"width": width, "height": height, "count": count, "dtype": pixels.dtype}
    with rasterio.open(path, "w", driver=driver, **profile) as dataset:
        if tags:
            dataset.colorinterp = [rasterio.enums.ColorInterp[tag] for tag in tags.split()]
        if names:
            dataset.descriptions = names
        dataset.write(np.moveaxis(pixels, 2, 0))
        if mask is not None:
            dataset.write_mask(mask)
    return path


def search(batcher, path, *, kind="operator", **options):
    """The parsed GeoJSON for an image file."""
    answer = detect(Source(path, path.name, kind), batcher, DetectOptions.parse(**options))
    return json.loads(b"".join(write_result(answer, "geojson")))
