"""Reads a scene as the model should see it: 8-bit RGB, upright, with invalid pixels black."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from itertools import product
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from rasterio.enums import ColorInterp, MaskFlags, Resampling
from rasterio.windows import Window

from skewbox.model.structures.boxes import Flags, Floats, Pixels
from skewbox.service.core.errors import OptionError
from skewbox.service.geo.georeferencing import read_georeferencing
from skewbox.service.io.dataset import (
    GDAL_ERRORS,
    Source,
    SupervisedDataset,
    exif_orientation,
    open_dataset,
    with_random_access,
)
from skewbox.service.io.gdal import SEQUENTIAL, stored_blocks
from skewbox.service.raster.arrays import ArraySource, open_array
from skewbox.service.raster.bands import choose_bands
from skewbox.service.raster.fill import CORNER_SIDE, corner_fill, mark_missing, without_small_areas
from skewbox.service.raster.pixels import (
    blacken,
    enlarge,
    estimate_range,
    needed_for,
    patch_extremes,
    sample,
    to_bytes,
)

# To display an EXIF orientation: whether to transpose, then mirror columns, then mirror rows.
_ORIENTATIONS = {
    1: (False, False, False),
    2: (False, True, False),
    3: (False, True, True),
    4: (False, False, True),
    5: (True, False, False),
    6: (True, True, False),
    7: (True, True, True),
    8: (True, False, True),
}


class SceneReader:
    """Reads windows of one image. Use it only in the thread that opened its dataset."""

    def __init__(
        self,
        dataset: SupervisedDataset,
        stack: ExitStack,
        *,
        bands: tuple[int, ...] | None,
        rescale: tuple[float, ...] | None,
        height: float | None,
    ) -> None:
        """Prepares a dataset for reading.

        `height` is that of the ground, for RPCs. What it opens is closed with `stack`.
        """
        self._dataset, self.files, self.source = dataset, dataset.inputs, dataset.inputs.source
        name = self.source.name
        self.georeferencing, self.warnings = read_georeferencing(dataset, name, height, stack)
        # Georeferencing refers to the pixels as they are stored.
        self._orientation = _ORIENTATIONS[1 if self.georeferencing else exif_orientation(dataset)]
        self.height, self.width = dataset.shape[:: -1 if self._orientation[0] else 1]
        self.bands = bands = choose_bands(dataset, bands, name)
        with_random_access(dataset, self.source, stack)
        if len({dataset.dtypes[band - 1] for band in bands}) > 1:
            raise OptionError(f"bands: {bands} differ in data type; choose bands of one type")
        self._palette = self._read_palette()
        self._has_own_mask = dataset.mask_flag_enums[bands[0] - 1] == [MaskFlags.per_dataset]
        self._alpha = self._find_alpha()
        self._dtype = np.dtype(dataset.dtypes[bands[0] - 1])
        self._fill, self._objects_have_fill_value = self._find_fill()
        self._is_negative = self._palette is None and bool(
            dataset.get_tag_item("MINISWHITE", "IMAGE_STRUCTURE")
        )
        self.rescale = rescale or self._default_range()

    def read(
        self,
        left: float,
        top: float,
        width: float,
        height: float,
        shape: tuple[int, int] | None = None,
    ) -> Pixels:
        """Reads a window as it is displayed, resampled to `shape` (rows, columns) if given."""
        rows, columns = shape or (int(height), int(width))
        transposed, mirror_columns, mirror_rows = self._orientation
        window = self._as_stored(left, top, width, height)
        if transposed:
            pixels = self._read_rgb(window, (columns, rows)).swapaxes(0, 1)
        else:
            pixels = self._read_rgb(window, (rows, columns))
        return pixels[:: -1 if mirror_rows else 1, :: -1 if mirror_columns else 1]

    def stores(self, left: float, top: float, width: float, height: float) -> bool:
        """Says whether a window is worth reading: not where a sparse file has no pixels."""
        return self._stores(self._as_stored(left, top, width, height))

    def _as_stored(self, left: float, top: float, width: float, height: float) -> Window:
        transposed, mirror_columns, mirror_rows = self._orientation
        left = max(self.width - left - width, 0) if mirror_columns else left
        top = max(self.height - top - height, 0) if mirror_rows else top
        return Window(top, left, height, width) if transposed else Window(left, top, width, height)

    def _read_rgb(self, window: Window, shape: tuple[int, int]) -> Pixels:
        if shape[0] > window.height and shape[1] > window.width:
            held = needed_for(window, self._dataset.width, self._dataset.height)
            return enlarge(self._read_rgb(held, (held.height, held.width)), held, window, shape)
        values, invalid = self._read_values(window, shape, self._objects_have_fill_value)
        if self._palette is not None:
            values = self._palette.take(values[..., 0], axis=0)
        pixels = to_bytes(values, *self.rescale) if self.rescale else values
        if self._is_negative:
            pixels = ~pixels
        if pixels.shape[2] == 1:
            pixels = np.dstack([pixels] * 3)
        if invalid.any():
            blacken(pixels.reshape(-1, 3), invalid.ravel())
        return pixels

    @property
    def is_striped(self) -> bool:
        return bool(self._dataset.block_shapes[0][1] == self._dataset.width)

    @property
    def is_cheap_to_reopen(self) -> bool:
        """Whether a second reader would repeat no download, copy, or decoding from the top."""
        dataset = self._dataset
        is_local = isinstance(dataset.address, Path) and dataset.driver != "MEM"
        return is_local and dataset.tiled_copy is None and dataset.driver not in SEQUENTIAL

    def _stores(self, window: Window) -> bool:
        """Says False if a sparse GeoTIFF has left out every block under the window."""
        dataset = self._dataset
        if dataset.driver != "GTiff":
            return True
        return any(stored_blocks(dataset, window)) or not self._is_sparse

    @cached_property
    def _is_sparse(self) -> bool:
        """Whether missing blocks were left out on purpose.

        Blocks are missing from a file whose index is cut short, too. Reading that one raises.
        """
        dataset = self._dataset
        corner = Window(dataset.width - 1, dataset.height - 1, 1, 1)
        return bool(dataset.read(dataset.count, window=corner).size)

    def _read_values(
        self, window: Window, shape: tuple[int, int], keep_small: bool = False
    ) -> tuple[NDArray, Flags]:
        """Reads (rows, columns, bands) values, and which pixels are invalid.

        With `keep_small`, small areas of the fill value are valid.
        """
        dataset, first = self._dataset, self.bands[0]
        resampling = Resampling.bilinear if self._palette is None else Resampling.nearest
        values, invalid = np.empty((*shape, len(self.bands)), self._dtype), np.zeros(shape, bool)
        # GDAL interleaves as it copies, which spares a pass over the pixels.
        dataset.read(
            self.bands, window=window, resampling=resampling, out=values.transpose(2, 0, 1)
        )
        if self._dtype.kind != "u" or not np.isnan(self._fill[0]):
            mark_missing(values.reshape(invalid.size, -1), self._fill, invalid.ravel())
            if keep_small and invalid.any():
                invalid = without_small_areas(invalid)
        if self._has_own_mask:
            invalid |= dataset.read_masks(first, window=window, out_shape=shape) == 0
        if self._alpha is not None:
            invalid |= dataset.read(self._alpha, window=window, out_shape=shape) == 0
        return values, invalid

    def _find_fill(self) -> tuple[Floats, bool]:
        """Finds each band's fill value, or NaN, and says whether white objects may have it too."""
        dataset, dtype = self._dataset, self._dtype
        declared = [dataset.nodatavals[band - 1] for band in self.bands]
        # As the file rounds it.
        with np.errstate(over="ignore"):
            fill = np.array(declared, dtype if dtype.kind == "f" else float).astype(float)
        if dtype == np.uint8 or self._palette is not None:
            return fill, self._palette is None and bool((fill == 255).all())
        if declared[0] is None:
            side = min(CORNER_SIDE, *dataset.shape)
            for top, left in product(*((0, extent - side) for extent in dataset.shape)):
                window = Window(left, top, side, side)
                if self._stores(window) and (
                    value := corner_fill(dataset.read(self.bands, window=window))
                ):
                    return np.full_like(fill, value), value > 0
        return fill, False

    def _default_range(self) -> tuple[float, float] | None:
        if self._palette is not None:
            return None
        if self._dtype != np.uint8:
            return estimate_range(sample(self._dataset.width, self._dataset.height, self._extremes))
        bits = self._dataset.get_tag_item("NBITS", "IMAGE_STRUCTURE", self.bands[0])
        return (0, 2 ** int(bits) - 1) if bits else None

    def _read_palette(self) -> Pixels | None:
        band = self.bands[0]
        if len(self.bands) > 1 or self._dataset.colorinterp[band - 1] != ColorInterp.palette:
            return None
        palette = np.zeros((1 << 16, 3), np.uint8)
        for index, (*colour, alpha) in self._dataset.colormap(band).items():
            palette[index] = colour if alpha else 0
        return palette

    def _find_alpha(self) -> int | None:
        """Finds the alpha band.

        Published NAIP files tag infrared as alpha. A real mask is nearly all on or off.
        """
        tags = self._dataset.colorinterp
        if ColorInterp.alpha not in tags or tags.index(ColorInterp.alpha) + 1 in self.bands:
            return None
        band = tags.index(ColorInterp.alpha) + 1

        def shown_values(window: Window) -> NDArray:
            values = (
                self._dataset.read(band, window=window) if self._stores(window) else np.empty(0)
            )
            return values[values > 0]

        samples = sample(self._dataset.width, self._dataset.height, shown_values)
        if not samples:
            return None
        shown = np.concatenate(samples)
        return band if np.mean(shown == shown.max()) > 0.8 else None

    def _extremes(self, window: Window) -> NDArray:
        if not self._stores(window):
            return np.empty(0)
        return patch_extremes(*self._read_values(window, (window.height, window.width)))


@contextmanager
def open_scene(
    source: Source,
    *,
    bands: tuple[int, ...] | None = None,
    rescale: tuple[float, ...] | None = None,
    height: float | None = None,
) -> Iterator[SceneReader]:
    with ExitStack() as stack:
        try:
            opened = open_array(source) if isinstance(source, ArraySource) else open_dataset(source)
            dataset = stack.enter_context(opened)
            yield SceneReader(dataset, stack, bands=bands, rescale=rescale, height=height)
        except GDAL_ERRORS as error:
            raise source.damaged(error) from None
