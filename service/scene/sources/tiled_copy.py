"""A temporary tiled copy of a file that is stored in whole rows, filled as windows are read."""

import math
import shutil
from pathlib import Path
from typing import Any

import numpy as np
from rasterio.enums import ColorInterp, MaskFlags
from rasterio.io import DatasetReader, DatasetWriter
from rasterio.windows import Window

from skewbox.service.scene.errors import NoRoomError
from skewbox.service.scene.sources.opening import SEQUENTIAL, decoded_bytes
from skewbox.service.scene.sources.supervision import SPARE_DISK_BYTES, Supervisor

_TILE_WIDTH = 256
_BYTES_A_STEP = 32 << 20
# Strips can be decoded again, so their copy starts afresh at this size.
_MOST_STRIP_BYTES = 2 << 30


class TiledCopy:
    def __init__(self, original: DatasetReader, folder: Path, supervisor: Supervisor) -> None:
        self._original, self._path, self._supervisor = original, folder / "tiled.tif", supervisor
        self._sequential = original.driver in SEQUENTIAL
        row_bytes = decoded_bytes(original, (1, original.width))
        # A TIFF's tiles are a multiple of 16 rows high.
        self._rows = int(np.clip(_BYTES_A_STEP // row_bytes // 16 * 16, 16, 256))
        flags = original.mask_flag_enums[0]
        self._masked = MaskFlags.per_dataset in flags and MaskFlags.alpha not in flags
        self._step_bytes = self._rows * row_bytes
        self._filled: set[int] = set()
        self._copy = self._create()

    def holding(self, window: Window | None, shape: tuple[int, ...] | None) -> Any:
        """The dataset to read this window from, at `shape`."""
        height, width = self._original.shape
        window = window or Window(0, 0, width, height)
        shrink = window.height / shape[-2] if shape else 1
        if not self._sequential and shrink >= 2 and self._original.overviews(1):
            return None
        # Resampling looks past the window's edge.
        margin = 0 if shrink == 1 else 4 * max(shrink, 1)
        first = 0 if self._sequential else max(int(window.row_off - margin), 0) // self._rows
        last = math.ceil(min(window.row_off + window.height + margin, height) / self._rows)
        steps = set(range(first, last))
        if not self._sequential:
            if len(steps) * self._step_bytes > _MOST_STRIP_BYTES:
                return None
            if len(steps | self._filled) * self._step_bytes > _MOST_STRIP_BYTES:
                self.close()
                self._copy = self._create()
        for step in sorted(steps - self._filled):
            self._fill(step)
        return self._copy

    def close(self) -> None:
        self._copy.close()
        self._path.unlink(missing_ok=True)
        self._supervisor.reserve(-len(self._filled) * self._step_bytes)
        self._filled.clear()

    def _create(self) -> DatasetWriter:
        original = self._original
        copy = DatasetWriter(
            self._path,
            "w+",
            driver="GTiff",
            width=original.width,
            height=original.height,
            count=original.count,
            dtype=original.dtypes[0],
            nodata=None if self._masked else original.nodata,
            photometric="MINISBLACK",
            interleave="band",
            tiled=True,
            blockxsize=_TILE_WIDTH,
            blockysize=self._rows,
            sparse_ok=True,
            bigtiff="YES",
        )
        # Alpha weighs in resampling. The other tags are read from the original.
        if original.colorinterp[-1] == ColorInterp.alpha and original.count > 1:
            copy.colorinterp = [*copy.colorinterp[:-1], ColorInterp.alpha]
        return copy

    def _fill(self, step: int) -> None:
        original, top = self._original, step * self._rows
        window = Window(0, top, original.width, min(self._rows, original.height - top))
        self._supervisor.proceed(window.width * window.height)
        if shutil.disk_usage(self._path.parent).free < self._step_bytes + SPARE_DISK_BYTES:
            raise NoRoomError("the disk for temporary files is full; free some space")
        self._supervisor.reserve(self._step_bytes)
        try:
            self._copy.write(DatasetReader.read(original, window=window), window=window)
            if self._masked:
                mask = DatasetReader.read_masks(original, 1, window=window)
                self._copy.write_mask(mask, window=window)
        except BaseException:
            self._supervisor.reserve(-self._step_bytes)
            raise
        self._filled.add(step)
