"""A raster's windows as 8-bit RGB, with invalid pixels black."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from rasterio.enums import ColorInterp, MaskFlags, Resampling
from rasterio.io import DatasetReader
from rasterio.windows import Window

from skewbox.model.boxes import Flags, Pixels
from skewbox.service.scene.stretch import estimate_range, to_bytes

_SAMPLE_SIDE, _SAMPLES_AN_AXIS = 256, 16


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
        values, invalid = self._read_values(window, shape)
        if self._palette is not None:
            values = np.moveaxis(self._palette[values[0]], 2, 0)
        pixels = np.empty((*shape, 3), np.uint8)
        for index, band in enumerate(values):
            shown = to_bytes(band, *self.rescale) if self.rescale else band
            for channel in range(index, 3, len(values)):
                pixels[..., channel] = shown
        if invalid is not None:
            pixels[invalid] = 0
        return pixels

    def _read_values(self, window: Window, shape: tuple[int, int]) -> tuple[NDArray, Flags | None]:
        dataset = self._dataset
        resampling = Resampling.bilinear if self._palette is None else Resampling.nearest
        values = dataset.read(self.bands, window=window, out_shape=shape, resampling=resampling)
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
            return estimate_range(
                self._read_values(w, (w.height, w.width)) for w in self._sample_windows()
            )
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
        samples = [self._dataset.read(band, window=w).ravel() for w in self._sample_windows()]
        values = np.concatenate(samples)
        shown = values[values > 0]
        return band if len(shown) and np.mean(shown == shown.max()) > 0.8 else None

    def _sample_windows(self) -> Iterator[Window]:
        """All of a small raster, or evenly spread parts of a large one."""

        def spans(extent: int) -> list[tuple[int, int]]:
            side = min(_SAMPLE_SIDE, extent)
            count = min(_SAMPLES_AN_AXIS, -(-extent // side))
            return [(s, s + side) for s in np.linspace(0, extent - side, count).astype(int)]

        for rows in spans(self._dataset.height):
            for columns in spans(self._dataset.width):
                yield Window.from_slices(rows, columns)
