"""A raster's windows as 8-bit RGB, with invalid pixels black."""

from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from rasterio.enums import ColorInterp, MaskFlags, Resampling
from rasterio.windows import Window

from skewbox.model.boxes import Flags, Pixels
from skewbox.service.scene.enlarging import enlarge, needed_for
from skewbox.service.scene.errors import OptionError
from skewbox.service.scene.raster import Raster
from skewbox.service.scene.sampling import sample
from skewbox.service.scene.sources.direct import stored_blocks
from skewbox.service.scene.sources.opening import SEQUENTIAL
from skewbox.service.scene.stretch import estimate_range, patch_extremes, to_bytes
from skewbox.service.scene.validity import blacken, mark_missing


class ColourReader:
    def __init__(
        self, dataset: Raster, *, bands: tuple[int, ...], rescale: tuple[float, ...] | None
    ) -> None:
        self._dataset, self.bands = dataset, bands
        if len({dataset.dtypes[band - 1] for band in bands}) > 1:
            raise OptionError(f"bands: {bands} differ in data type; choose bands of one type")
        self._palette = self._read_palette()
        self._has_own_mask = dataset.mask_flag_enums[bands[0] - 1] == [MaskFlags.per_dataset]
        self._alpha = self._find_alpha()
        self.rescale = rescale or self._default_range()

    def read(self, window: Window, shape: tuple[int, int]) -> Pixels:
        """The window, resampled to (rows, columns, 3)."""
        if shape[0] > window.height and shape[1] > window.width:
            held = needed_for(window, self._dataset.width, self._dataset.height)
            return enlarge(self.read(held, (held.height, held.width)), held, window, shape)
        values, invalid = self._read_values(window, shape)
        if self._palette is not None:
            values = self._palette.take(values[..., 0], axis=0)
        pixels = to_bytes(values, *self.rescale) if self.rescale else values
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
        """A second reader would repeat a download, a tiled copy, or decoding from the top."""
        dataset = self._dataset
        is_local = isinstance(dataset.address, Path)
        return is_local and dataset.tiled_copy is None and dataset.driver not in SEQUENTIAL

    def stores(self, window: Window) -> bool:
        """False if a sparse GeoTIFF has left out every block under the window."""
        dataset = self._dataset
        if dataset.driver != "GTiff":
            return True
        return any(stored_blocks(dataset, window)) or not self._is_sparse

    @cached_property
    def _is_sparse(self) -> bool:
        """Blocks are missing from a file whose index is cut short, too. Reading that one raises."""
        dataset = self._dataset
        corner = Window(dataset.width - 1, dataset.height - 1, 1, 1)
        return bool(dataset.read(dataset.count, window=corner).size)

    def _read_values(self, window: Window, shape: tuple[int, int]) -> tuple[NDArray, Flags]:
        """(rows, columns, bands) values, and which pixels are invalid."""
        dataset, first = self._dataset, self.bands[0]
        resampling = Resampling.bilinear if self._palette is None else Resampling.nearest
        dtype = np.dtype(dataset.dtypes[first - 1])
        values, invalid = np.empty((*shape, len(self.bands)), dtype), np.zeros(shape, bool)
        # GDAL interleaves as it copies, which spares a pass over the pixels.
        dataset.read(
            self.bands, window=window, resampling=resampling, out=values.transpose(2, 0, 1)
        )
        nodata = dataset.nodatavals[first - 1]
        if nodata is not None or dtype.kind == "f":
            # As the file rounds it.
            stored = float(np.array(nodata, dtype if dtype.kind == "f" else float))
            mark_missing(values.reshape(invalid.size, -1), stored, invalid.ravel())
        if self._has_own_mask:
            invalid |= dataset.read_masks(first, window=window, out_shape=shape) == 0
        if self._alpha is not None:
            invalid |= dataset.read(self._alpha, window=window, out_shape=shape) == 0
        return values, invalid

    def _default_range(self) -> tuple[float, float] | None:
        if self._palette is not None:
            return None
        if self._dataset.dtypes[self.bands[0] - 1] != "uint8":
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
        """Published NAIP files tag infrared as alpha. A real mask is nearly all on or off."""
        tags = self._dataset.colorinterp
        if ColorInterp.alpha not in tags or tags.index(ColorInterp.alpha) + 1 in self.bands:
            return None
        band = tags.index(ColorInterp.alpha) + 1

        def shown_values(window: Window) -> NDArray:
            values = self._dataset.read(band, window=window) if self.stores(window) else np.empty(0)
            return values[values > 0]

        samples = sample(self._dataset.width, self._dataset.height, shown_values)
        if not samples:
            return None
        shown = np.concatenate(samples)
        return band if np.mean(shown == shown.max()) > 0.8 else None

    def _extremes(self, window: Window) -> NDArray:
        if not self.stores(window):
            return np.empty(0)
        return patch_extremes(*self._read_values(window, (window.height, window.width)))
