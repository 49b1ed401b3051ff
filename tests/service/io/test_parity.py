"""Vendors' files lie on the same ground for the command and for the server."""

import shutil

import numpy as np
import pytest
import rasterio
from PIL import Image
from rasterio.control import GroundControlPoint

from harness.painted import paint, write_raster
from skewbox.service.core.errors import UnusableImageError
from skewbox.service.io.sources import operator_source, requested_source
from skewbox.service.raster.reader import open_scene

POINTS = np.array([[0.0, 0.0], [100, 50]])


def ground(path, **options):
    """Where two pixels lie, which must not depend on who asks."""
    places = []
    for source in (operator_source(str(path)), requested_source(str(path), [str(path.parent)])):
        with open_scene(source, **options) as scene:
            places.append(scene.georeferencing.project(POINTS))
    np.testing.assert_allclose(*places, rtol=0, atol=1e-9)
    return places[0]


@pytest.mark.parametrize("product", ["pleiades_tiles", "neo_rpc"])
def test_each_tile_of_an_airbus_product_has_its_own_place(real_data, product):
    first, second = map(ground, sorted((real_data / "faults" / product).glob("IMG_*")))
    assert np.abs(first - second).min() > 5e-4


def test_a_nitfs_rpcs_are_preferred_to_its_corners(real_data):
    both, alone = (real_data / "faults" / name for name in ("corners_and_rpc.ntf", "rpc_only.ntf"))
    np.testing.assert_array_equal(ground(both, height=300), ground(alone, height=300))


def test_control_points_may_lie_across_the_antimeridian(tmp_path):
    points = [
        GroundControlPoint(y, x, (179.9995 + x * 1e-5 + 180) % 360 - 180, -17 - y * 1e-5)
        for x in (0, 200)
        for y in (0, 100)
    ]
    path = write_raster(tmp_path / "a.tif", paint(200, 100, []), gcps=points, crs="EPSG:4326")
    np.testing.assert_allclose(ground(path) % [360, -90], [[179.9995, -17], [180.0005, -17.0005]])


def test_a_local_system_with_a_known_name_is_that_system(tmp_path):
    pixels, grid = paint(200, 100, []), rasterio.Affine(1, 0, 1e6, 0, -1, 5e6)
    local = 'LOCAL_CS["WGS 84 / Pseudo-Mercator",UNIT["metre",1]]'
    named = write_raster(tmp_path / "a.tif", pixels, transform=grid, crs=local)
    known = write_raster(tmp_path / "b.tif", pixels, transform=grid, crs="EPSG:3857")
    np.testing.assert_allclose(ground(named), ground(known))


@pytest.mark.parametrize("space", [" ", "\xa0"])
def test_a_world_file_may_group_its_digits(tmp_path, space):
    for stem, numbers in (("a", "500000.13\n5000000.5"), ("b", "500_000,13\n5_000_000,5")):
        Image.fromarray(paint(200, 100, [])).save(tmp_path / f"{stem}.png")
        (tmp_path / f"{stem}.pgw").write_text(f"1\n0\n0\n-1\n{numbers}\n".replace("_", space))
        (tmp_path / f"{stem}.prj").write_text(rasterio.CRS.from_epsg(32631).to_wkt())
    np.testing.assert_array_equal(ground(tmp_path / "a.png"), ground(tmp_path / "b.png"))


def test_a_second_image_is_refused_unless_it_is_a_thumbnail(real_data, tmp_path):
    page = Image.fromarray(paint(200, 100, []))
    page.save(tmp_path / "pages.tif", save_all=True, append_images=[page])
    page.save(tmp_path / "thumbnail.tif", save_all=True, append_images=[page.reduce(4)])
    shutil.copy(real_data / "faults/two_segments.ntf", tmp_path)
    for name in ("pages.tif", "two_segments.ntf"):
        with pytest.raises(UnusableImageError, match="holds 2 images"):
            ground(tmp_path / name)
    with open_scene(operator_source(str(tmp_path / "thumbnail.tif"))) as scene:
        assert scene.width == 200
