"""A raster's windows as 8-bit RGB, with invalid pixels black."""

import math
from itertools import product

import numpy as np
from numpy.typing import NDArray
from rasterio.enums import ColorInterp, Interleaving, MaskFlags, Resampling
from rasterio.io import DatasetReader
from rasterio.windows import Window

from skewbox.model.boxes import Flags, Pixels
from skewbox.service.scene.sampling import sample
from skewbox.service.scene.stretch import estimate_range, patch_extremes, to_bytes


class ColourReader:
    def __init__(
        self, dataset: DatasetReader, *, bands: tuple[int, ...], rescale: tuple[float, ...] | None
    ) -> None:
        self._dataset, self.bands = dataset, bands
        self._palette = self._read_palette()
        self._has_own_mask = dataset.mask_flag_enums[bands[0] - 1] == [MaskFlags.per_dataset]
        self._alpha = self._find_alpha()
        self.rescale = rescale or self._default_range()

    def read(self, window: Window, shape: tuple[int, int]) -> Pixels:
        """The window, resampled to (rows, columns, 3)."""
        pixels = np.empty((*shape, 3), np.uint8)
        if self._palette is None and not self.rescale and len(self.bands) == 3:
            # GDAL interleaves as it copies, which spares a pass over the pixels.
            _, invalid = self._read_values(window, shape, np.moveaxis(pixels, 2, 0))
        else:
            invalid = self._convert(*self._read_values(window, shape), pixels)
        if invalid is not None:
            pixels[invalid] = 0
        return pixels

    def stores(self, window: Window) -> bool:
        """False if a sparse GeoTIFF has left out every block under the window."""
        dataset = self._dataset
        if dataset.driver != "GTiff":
            return True
        rows, columns = (
            range(int(start // side), math.ceil(end / side))
            for (start, end), side in zip(window.toranges(), dataset.block_shapes[0], strict=True)
        )
        planes = self.bands if dataset.interleaving == Interleaving.band else self.bands[:1]
        return any(
            dataset.get_tag_item(f"BLOCK_OFFSET_{x}_{y}", "TIFF", band)
            for band, y, x in product(planes, rows, columns)
        )

    def _convert(self, values: NDArray, invalid: Flags | None, pixels: Pixels) -> Flags | None:
        if self._palette is not None:
            values = np.moveaxis(self._palette[values[0]], 2, 0)
        for index, band in enumerate(values):
            shown = to_bytes(band, *self.rescale) if self.rescale else band
            for channel in range(index, 3, len(values)):
                pixels[..., channel] = shown
        return invalid

    def _read_values(
        self, window: Window, shape: tuple[int, int], out: NDArray | None = None
    ) -> tuple[NDArray, Flags | None]:
        dataset = self._dataset
        resampling = Resampling.bilinear if self._palette is None else Resampling.nearest
        into = {"out_shape": shape} if out is None else {"out": out}
        values = dataset.read(self.bands, window=window, resampling=resampling, **into)
        faults = []
        nodata = dataset.nodatavals[self.bands[0] - 1]
        if nodata is not None:
            faults.append((values == nodata).all(axis=0))
        if values.dtype.kind == "f":
            faults.append(~np.isfinite(values).all(axis=0))
        if self._has_own_mask:
            faults.append(dataset.read_masks(self.bands[0], window=window, out_shape=shape) == 0)
        if self._alpha is not None:
            faults.append(dataset.read(self._alpha, window=window, out_shape=shape) == 0)
        return values, np.logical_or.reduce(faults) if faults else None

    def _default_range(self) -> tuple[float, float] | None:
        if self._palette is not None:
            return None
        if any(self._dataset.dtypes[band - 1] != "uint8" for band in self.bands):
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
