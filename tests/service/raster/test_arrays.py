"""An array is read in place, and just as the same pixels in a GeoTIFF are."""

import tempfile

import numpy as np
import pytest

from harness.painted import write_raster
from skewbox.service.io.sources import Source
from skewbox.service.raster.arrays import array_source
from skewbox.service.raster.reader import open_scene

LAYOUTS = {
    "as made": lambda values: values,
    "bands first": lambda values: np.ascontiguousarray(np.moveaxis(values, 2, 0)),
    "by columns": np.asfortranarray,
    "a window": lambda values: np.pad(values, [(3, 4), (5, 6), (0, 0)])[3:-4, 5:-6],
    "reversed twice": lambda values: values[::-1, :, ::-1].copy()[::-1, :, ::-1],
    "big-endian": lambda values: values.astype(values.dtype.newbyteorder(">")),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("dtype", "bands"), [("uint8", 3), ("uint8", 4), ("int16", 1), ("uint32", 3), ("float64", 3)]
)
def test_any_layout_gives_the_pixels_of_a_file(tmp_path, monkeypatch, layout, dtype, bands):
    values = np.random.default_rng(0).integers(1, 250, (90, 120, bands)).astype(dtype)
    values[..., 3:] = 255
    file = Source(write_raster(tmp_path / "a.tif", values), "a.tif")
    array = array_source(LAYOUTS[layout](values), band_axis=None, transform=None, crs=None)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "no such folder"))
    with open_scene(file) as expected, open_scene(array) as scene:
        for shape in (None, (100, 160), (20, 30)):
            window = 10, 20, 80, 50, shape
            np.testing.assert_array_equal(scene.read(*window), expected.read(*window))
