"""A scene as the model saw it, in JPEG tiles. Level 0 is full size, and each next one is half."""

import io
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from PIL import Image

from skewbox.model.files import replacing
from skewbox.service.core.limits import check_free
from skewbox.service.io.dataset import SupervisedDataset
from skewbox.service.io.gdal import SEQUENTIAL
from skewbox.service.raster.reader import SceneReader

SIDE = 512
# A tile is read from the file if that decodes at most this many levels' worth more than it shows.
_DIRECT_LEVELS = 2

# Level, column and row.
Place = tuple[int, int, int]


def first_stored_level(dataset: SupervisedDataset) -> int:
    """The finest level whose tiles would be slow to read from the file one at a time."""
    if dataset.driver in SEQUENTIAL or dataset.block_shapes[0][1] == dataset.width > SIDE:
        return 0
    factors = dataset.overviews(1)
    # Some files have only their coarse overviews.
    if factors and min(factors) > 1 << _DIRECT_LEVELS:
        factors = []
    return _DIRECT_LEVELS + round(math.log2(max(factors, default=1)))


@dataclass(frozen=True)
class Pyramid:
    width: int
    height: int
    # This level and those above it are built once, in `folder`.
    first_stored: int
    folder: Path

    @property
    def levels(self) -> int:
        """The number of levels, of which the last is a single tile."""
        return ((max(self.width, self.height) - 1) // SIDE).bit_length() + 1

    @property
    def is_built(self) -> bool:
        return self.first_stored >= self.levels or self._path((self.levels - 1, 0, 0)).exists()

    def has(self, place: Place) -> bool:
        level, column, row = place
        if not 0 <= level < self.levels:
            return False
        rows, columns = self._grid(level)
        return 0 <= column < columns and 0 <= row < rows

    def read(self, scene: SceneReader, place: Place) -> bytes:
        """A tile below `first_stored`."""
        return _encode(self._read(scene, place))

    def stored(self, place: Place) -> bytes:
        """A tile from `first_stored` up, once the pyramid is built."""
        try:
            return self._path(place).read_bytes()
        except FileNotFoundError:
            return _encode(self._blank(place))

    def build(self, scene: SceneReader, on_progress: Callable[[float], None]) -> None:
        """Reads the scene once, from the top. It carries on from a build that was stopped."""
        first = self.first_stored
        total = math.prod(self._grid(first))
        for done, place in enumerate(self._places(first)):
            on_progress(done / total)
            if not self._path(place).exists():
                self._store(place, self._read(scene, place))
        for level in range(first + 1, self.levels):
            for place in self._places(level):
                on_progress(1)
                if not self._path(place).exists():
                    self._store(place, self._join_quarters(place))

    def _grid(self, level: int) -> tuple[int, int]:
        return math.ceil(self.height / (SIDE << level)), math.ceil(self.width / (SIDE << level))

    def _places(self, level: int) -> Iterator[Place]:
        return ((level, column, row) for row, column in product(*map(range, self._grid(level))))

    def _window(self, place: Place) -> tuple[int, int, int, int]:
        level, column, row = place
        span = SIDE << level
        left, top = column * span, row * span
        return left, top, min(span, self.width - left), min(span, self.height - top)

    def _size(self, place: Place) -> tuple[int, int]:
        """Returns a tile's size, which at the right and the bottom is cut short."""
        width, height = self._window(place)[2:]
        return _shrunk(width, place[0]), _shrunk(height, place[0])

    def _path(self, place: Place) -> Path:
        return self.folder / "{}-{}-{}.jpg".format(*place)

    def _blank(self, place: Place) -> Image.Image:
        return Image.new("RGB", self._size(place))

    def _read(self, scene: SceneReader, place: Place) -> Image.Image:
        level, window = place[0], self._window(place)
        overview = min(level, max(self.first_stored - _DIRECT_LEVELS, 0))
        if not overview and not scene.stores(*window):
            return self._blank(place)
        pixels = scene.read(*window, (_shrunk(window[3], overview), _shrunk(window[2], overview)))
        # Pillow averages faster than GDAL resamples, and keeps a short tile's pixels in place.
        return Image.fromarray(pixels).reduce(1 << (level - overview))

    def _join_quarters(self, place: Place) -> Image.Image:
        (level, column, row), tile = place, self._blank(place)
        for x, y in product((0, 1), repeat=2):
            if (path := self._path((level - 1, 2 * column + x, 2 * row + y))).exists():
                with Image.open(path, formats=["JPEG"]) as quarter:
                    tile.paste(quarter.reduce(2), (x * SIDE // 2, y * SIDE // 2))
        return tile

    def _store(self, place: Place, tile: Image.Image) -> None:
        # The last tile, even if it is black, shows that the build is complete.
        if tile.getbbox() is None and place[0] < self.levels - 1:
            return
        check_free(self.folder)
        with replacing(self._path(place)) as partial:
            partial.write_bytes(_encode(tile))


def _shrunk(length: int, level: int) -> int:
    return math.ceil(length / (1 << level))


def _encode(tile: Image.Image) -> bytes:
    file = io.BytesIO()
    # Halving the colours' resolution would smear a car's.
    tile.save(file, "JPEG", quality=88, subsampling=0)
    return file.getvalue()
