"""A scene's tiles, against block means of its pixels."""

import io
from itertools import product

import numpy as np
import pytest
import rasterio
from PIL import Image

from harness.painted import write_raster
from skewbox.service.core.errors import StoppedError
from skewbox.service.core.limits import Supervisor, supervised
from skewbox.service.io.dataset import open_dataset
from skewbox.service.io.sources import Source
from skewbox.service.raster.fill import CORNER_SIDE
from skewbox.service.raster.reader import open_scene
from skewbox.service.web.pyramid import SIDE, Pyramid, first_stored_level

WIDTH, HEIGHT = 4201, 1030


class Meter(Supervisor):
    pixels = 0

    def proceed(self, pixels=0):
        self.pixels += pixels


@pytest.fixture(scope="module")
def pixels():
    patches = np.random.default_rng(0).integers(1, 256, (17, 66, 3), np.uint8)
    pixels = patches.repeat(64, 0).repeat(64, 1)[:HEIGHT, :WIDTH]
    pixels[:SIDE, :SIDE] = 0
    return pixels


def pyramid_of(path):
    source = Source(path, path.name)
    with open_dataset(source) as dataset:
        return source, Pyramid(WIDTH, HEIGHT, first_stored_level(dataset), path.parent)


@pytest.mark.parametrize(
    ("kind", "first"), [("png", 0), ("strips", 0), ("tiles", 2), ("overviews", 4)]
)
def test_every_tile_is_the_mean_of_its_pixels(tmp_path, pixels, kind, first):
    options = {}
    if kind == "png":
        path = write_raster(tmp_path / "a.png", pixels, driver="PNG", zlevel=1)
    else:
        deep = pixels[..., ::-1].astype(np.uint16) * 16
        path = write_raster(tmp_path / "a.tif", deep, tiled=kind != "strips")
        options = {"bands": (3, 2, 1), "rescale": (0, 255 * 16)}
    if kind == "overviews":
        with rasterio.open(path, "r+") as dataset:
            dataset.build_overviews([2, 4], rasterio.enums.Resampling.average)
    source, pyramid = pyramid_of(path)
    assert (pyramid.first_stored, pyramid.levels, pyramid.is_built) == (first, 5, False)
    with supervised(meter := Meter()), open_scene(source, **options) as scene:
        # Opening looks at the corners for fill.
        corners = 0 if kind == "png" else 4 * CORNER_SIDE**2
        pyramid.build(scene, lambda share: None)
        assert (pyramid.is_built, meter.pixels) == (True, WIDTH * HEIGHT + corners)
        for level, row, column in product(range(5), range(4), range(10)):
            place, step = (level, column, row), 1 << level
            # The patches are flat, so one pixel of each block is its mean.
            expected = pixels[::step, ::step][row * SIDE :, column * SIDE :][:SIDE, :SIDE]
            assert pyramid.has(place) == bool(expected.size)
            if expected.size:
                data = pyramid.stored(place) if level >= first else pyramid.read(scene, place)
                tile = np.asarray(Image.open(io.BytesIO(data)), np.int16)
                assert tile.shape == expected.shape
                # GDAL fits an overview to the whole scene, which shifts it by under a pixel.
                limit = 12 if kind == "overviews" else 4
                assert np.abs(tile - expected).mean() < limit, place


def test_a_stopped_build_carries_on_and_stores_no_black_tile(tmp_path, pixels):
    source, pyramid = pyramid_of(write_raster(tmp_path / "a.tif", pixels))

    def stop_midway(share):
        if share > 0.5:
            raise StoppedError

    with supervised(meter := Meter()), open_scene(source) as scene:
        with pytest.raises(StoppedError):
            pyramid.build(scene, stop_midway)
        assert not pyramid.is_built
        pyramid.build(scene, lambda share: None)
    assert (pyramid.is_built, meter.pixels) == (True, WIDTH * HEIGHT + SIDE * SIDE)
    assert len(list(tmp_path.glob("0-*.jpg"))) == 9 * 3 - 1
