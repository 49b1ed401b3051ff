"""Labelled images as training reads them: at the served scale, and blank where unlabelled."""

import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import rasterio
import shapely
from filelock import FileLock
from numpy.typing import ArrayLike
from rasterio.features import geometry_mask
from rasterio.transform import Affine
from rasterio.windows import Window

from skewbox.model.data.samples import FalseAlarms, LabelledImage, TrainingSet, match_classes
from skewbox.model.files import replacing
from skewbox.model.store.card import ModelCard
from skewbox.model.structures.boxes import Pixels, as_boxes
from skewbox.service.datasets.dataset import Sample, Split, class_counts
from skewbox.service.datasets.labels import Size
from skewbox.service.inference.options import DetectOptions
from skewbox.service.inference.scales import choose_scaling
from skewbox.service.io.sources import Source
from skewbox.service.raster.reader import open_scene

_ROWS_AT_A_TIME = 512
# An image of up to this many pixels is decoded again for each crop, rather than copied.
_SMALL = 1 << 20
_COPY = {"driver": "GTiff", "count": 3, "dtype": "uint8", "tiled": True, "bigtiff": "IF_SAFER"}
_COMPRESSION = {"compress": "zstd", "zstd_level": 1, "predictor": 2}


@dataclass
class PixelStore:
    """A folder of decoded pixels, which all the processes of a run share through the page cache."""

    folder: Path
    # What is left for uncompressed copies.
    free_bytes: int = 16 << 30

    def reserve(self, size: int) -> bool:
        fits = size <= self.free_bytes
        self.free_bytes -= size * fits
        return fits


class ImagePart:
    """The rectangle round `area` in an image stretched to `size`, and black outside `area`."""

    def __init__(
        self, path: Path, size: tuple[int, int], area: shapely.Polygon, store: PixelStore
    ) -> None:
        self._path, self._size, self._area = path, size, area
        left, top, right, bottom = np.round(area.bounds, 2)
        self.left, self.top = math.floor(left), math.floor(top)
        self.width, self.height = math.ceil(right) - self.left, math.ceil(bottom) - self.top
        identity = path.resolve(), path.stat().st_mtime_ns, size, area.wkb
        self._copy = store.folder / hashlib.sha256(repr(identity).encode()).hexdigest()
        self._is_raw = store.reserve(3 * self.width * self.height)

    def read(self, left: int, top: int, width: int, height: int) -> Pixels:
        if self._is_raw:
            copy = self._copied(".rgb", self._write_raw)
            pixels = np.asarray(np.memmap(copy, np.uint8, "r", shape=(self.height, self.width, 3)))
        elif math.prod(self._size) > _SMALL:
            with rasterio.open(self._copied(".tif", self._write_tiled), driver="GTiff") as tiled:
                bands = tiled.read(window=Window(left, top, width, height))
            return np.ascontiguousarray(np.moveaxis(bands, 0, 2))
        else:
            pixels = np.concatenate([strip for _, strip in self._strips()])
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

    def _copied(self, suffix: str, write: Callable[[Path], None]) -> Path:
        """A PNG, a JPEG or a striped TIFF has to be decoded far beyond each window."""
        path = self._copy.with_suffix(suffix)
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(path.with_suffix(".lock")):
                if not path.exists():
                    with replacing(path) as partial:
                        write(partial)
        return path

    def _write_raw(self, path: Path) -> None:
        with path.open("wb") as copy:
            for _, strip in self._strips():
                copy.write(strip.tobytes())

    def _write_tiled(self, path: Path) -> None:
        profile = _COPY | _COMPRESSION | {"width": self.width, "height": self.height}
        with rasterio.open(path, "w", **profile) as copy:
            for row, strip in self._strips():
                copy.write(np.moveaxis(strip, 2, 0), window=Window(0, row, self.width, len(strip)))


def served_size(sample: Sample, card: ModelCard) -> tuple[int, int]:
    """The width and height of the image, once resampled into the card's range of resolution."""
    if sample.raster.metres is None:
        return sample.raster.size
    with open_scene(Source(sample.path, str(sample.path))) as scene:
        # Enlargement within the range is left to the augmentation.
        card = card.model_copy(update={"enlarge_to_m": None})
        scaling = choose_scaling(scene, card, DetectOptions(gsd=sample.stated_gsd))
        return scaling.width, scaling.height


def training_images(
    sample: Sample,
    size: Size,
    classes: Sequence[str],
    store: PixelStore,
    false_alarms: ArrayLike = (),
) -> Iterator[LabelledImage]:
    """One for each separate piece of the labelled area, in the image stretched to `size`."""
    scale, alarms = np.divide(size, sample.raster.size), as_boxes(false_alarms)
    for piece in shapely.get_parts(sample.area):
        area = shapely.transform(piece, lambda points: (points * scale).round(6))
        image = ImagePart(sample.path, size, area, store)
        if image.width > 1 and image.height > 1:
            labels = sample.labels if sample.labels.area is None else sample.labels.within(piece)
            objects = labels.objects(classes, scale)
            own = alarms[shapely.intersects_xy(piece, alarms[:, :2])] * [*scale, *scale, 1]
            for boxes in (objects.boxes, own):
                boxes[:, :2] -= image.left, image.top
            yield LabelledImage(sample.path.name, image, objects, own)


def training_sets(
    splits: Sequence[Split],
    card: ModelCard,
    store: PixelStore,
    inherited: Sequence[str] = (),
    false_alarms: Sequence[FalseAlarms] = (),
) -> list[TrainingSet]:
    """Makes a set for training from each split.

    Upright boxes do teach the shape of a class that is neither `inherited` nor oriented.
    """
    classes = card.trained_classes
    shaped = class_counts([split for split in splits if split.options.boxes == "oriented"])
    known = list(match_classes([*shaped, *inherited], classes).values())
    sets = []
    for split, alarms in zip(splits, false_alarms or [{}] * len(splits), strict=True):
        options, images, sizes = split.options, [], [served_size(sample, card) for sample in split]
        for place, (sample, size) in enumerate(zip(split, sizes, strict=True)):
            for item in training_images(sample, size, classes, store, alarms.get(place, ())):
                upright = np.isin(item.objects.labels, known) & (options.boxes == "upright")
                images.append(replace(item, objects=replace(item.objects, upright=upright)))
        unlabelled = [i for i, name in enumerate(classes) if not split.labels_class(name)]
        resampling = np.median(np.divide(sizes, [sample.raster.size for sample in split]))
        sets.append(
            TrainingSet(
                images,
                weight=options.weight,
                unlabelled=tuple(unlabelled),
                min_length=options.min_length_px * float(resampling),
                round_classes=tuple(match_classes(options.round_classes, classes).values()),
                scales=options.scales,
            )
        )
    return sets
