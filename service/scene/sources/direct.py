"""Reading an uncompressed TIFF past GDAL's block cache, which halves the cost."""

import math
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

import rasterio
from rasterio.enums import Interleaving
from rasterio.errors import RasterioIOError
from rasterio.io import DatasetReader
from rasterio.session import DummySession
from rasterio.windows import Window


def direct_reading() -> Any:
    """For opening one local file. GDAL keeps the setting with it, and the opener cannot take it."""
    return rasterio.Env(session=DummySession(), GTIFF_DIRECT_IO=True)


def stored_blocks(dataset: DatasetReader, window: Window) -> Iterator[tuple[int, str, int]]:
    """The offset, place and band of each block that a GeoTIFF stores under the window."""
    rows, columns = (
        range(int(start // side), math.ceil(end / side))
        for (start, end), side in zip(window.toranges(), dataset.block_shapes[0], strict=True)
    )
    bands = dataset.indexes if dataset.interleaving == Interleaving.band else (1,)
    for band, y, x in product(bands, rows, columns):
        if offset := dataset.get_tag_item(f"BLOCK_OFFSET_{x}_{y}", "TIFF", band):
            yield int(offset), f"{x}_{y}", band


def check_stored(dataset: DatasetReader, window: Window, path: Path) -> None:
    """A direct read gives no error for pixels past the end of the file."""
    if last := max(stored_blocks(dataset, window), default=None):
        offset, place, band = last
        size = dataset.get_tag_item(f"BLOCK_SIZE_{place}", "TIFF", band)
        if size is None or offset + int(size) > path.stat().st_size:
            raise RasterioIOError("its pixels run past its end")
