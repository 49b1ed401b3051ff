"""Labelled images as training reads them: at the served scale, and blank where unlabelled."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import rasterio
import shapely
from filelock import FileLock
from rasterio.features import geometry_mask
from rasterio.transform import Affine
from rasterio.windows import Window

from skewbox.model.boxes import Pixels
from skewbox.model.card import ModelCard
from skewbox.model.data.labelled import LabelledImage
from skewbox.model.files import replacing
from skewbox.service.learning.datasets import Sample
from skewbox.service.scene.options import DetectOptions
from skewbox.service.scene.raster import Source
from skewbox.service.scene.scene import open_scene
from skewbox.service.scene.view import choose_view

_ROWS_AT_A_TIME = 512
# An image of up to this many pixels is decoded again for each crop, rather than copied.
_SMALL = 1 << 20
_COPY = {"driver": "GTiff", "count": 3, "dtype": "uint8", "tiled": True, "bigtiff": "IF_SAFER"}
_COMPRESSION = {"compress": "zstd", "zstd_level": 1, "predictor": 2}


@dataclass
class PixelStore:
    """Where decoded pixels go: each process's memory while that lasts, and then a shared folder."""

    folder: Path
    free_bytes: int = 3 << 30


class ImagePart:
    """The rectangle round `area` in an image stretched to `size`, and black outside `area`."""

    def __init__(
        self, path: Path, size: tuple[int, int], area: shapely.Polygon, store: PixelStore
    ) -> None:
        self._path, self._size, self._area, self._store = path, size, area, store
        left, top, right, bottom = np.round(area.bounds, 2)
        self.left, self.top = math.floor(left), math.floor(top)
        self.width, self.height = math.ceil(right) - self.left, math.ceil(bottom) - self.top
        self._pixels: Pixels | None = None

    def read(self, left: int, top: int, width: int, height: int) -> Pixels:
        pixels, count = self._pixels, self.width * self.height
        if pixels is None:
            fits = 3 * count <= self._store.free_bytes
            if not fits and math.prod(self._size) > _SMALL:
                with rasterio.open(self._tiled_copy(), driver="GTiff") as copy:
                    bands = copy.read(window=Window(left, top, width, height))
                return np.ascontiguousarray(np.moveaxis(bands, 0, 2))
            pixels = np.empty((self.height, self.width, 3), np.uint8)
            for row, strip in self._strips():
                pixels[row : row + len(strip)] = strip
            if fits:
                self._pixels = pixels
                self._store.free_bytes -= pixels.nbytes
        return pixels[top : top + height, left : left + width]

    def _strips(self) -> Iterator[tuple[int, Pixels]]:
        is_whole = self._area.area == self.width * self.height
        with open_scene(Source(self._path, str(self._path))) as scene:
            pixel_size = np.divide([scene.width, scene.height], self._size)
            for row in range(0, self.height, _ROWS_AT_A_TIME):
                top, height = self.top + row, min(_ROWS_AT_A_TIME, self.height - row)
                (x, y), (w, h) = np.array([[self.left, top], [self.width, height]]) * pixel_size
                strip = scene.read(x, y, w, h, shape=(height, self.width))
                if not is_whole:
                    shift = Affine.translation(self.left, top)
                    strip[geometry_mask([self._area], strip.shape[:2], shift)] = 0
                yield row, strip

    def _tiled_copy(self) -> Path:
        """A PNG, a JPEG or a striped TIFF has to be decoded far beyond each window."""
        identity = self._path.resolve(), self._path.stat().st_mtime_ns, self._size, self._area.wkb
        path = self._store.folder / f"{hashlib.sha256(repr(identity).encode()).hexdigest()}.tif"
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            if not path.exists():
                profile = _COPY | _COMPRESSION | {"width": self.width, "height": self.height}
                with replacing(path) as partial, rasterio.open(partial, "w", **profile) as copy:
                    for row, strip in self._strips():
                        window = Window(0, row, self.width, len(strip))
                        copy.write(np.moveaxis(strip, 2, 0), window=window)
        return path


def served_size(sample: Sample, card: ModelCard) -> tuple[int, int]:
    """The width and height that the image is resampled to before the model sees it."""
    if sample.frame.metres is None:
        return sample.frame.size
    with open_scene(Source(sample.path, str(sample.path))) as scene:
        view = choose_view(scene, card, DetectOptions())
        return view.width, view.height


def training_images(
    sample: Sample, size: tuple[int, int], classes: Sequence[str], store: PixelStore
) -> Iterator[LabelledImage]:
    """One for each separate piece of the labelled area, in the image stretched to `size`."""
    scale = np.divide(size, sample.frame.size)
    for piece in shapely.get_parts(sample.area):
        area = shapely.transform(piece, lambda points: (points * scale).round(6))
        image = ImagePart(sample.path, size, area, store)
        if image.width > 1 and image.height > 1:
            labels = sample.labels if sample.labels.area is None else sample.labels.within(piece)
            objects = labels.objects(classes, scale)
            objects.boxes[:, :2] -= image.left, image.top
            yield LabelledImage(sample.path.name, image, objects)
