"""skewbox leaves its caller's GDAL alone, and keeps rasterio's private names in one module."""

import ast
import io
import subprocess
import sys

import numpy as np
import pytest
import rasterio
import rasterio.warp

from harness.painted import paint, write_raster
from skewbox.service.io.gdal import DRIVERS, GDAL_ERRORS, HandleThread, open_checked, published
from skewbox.service.io.sources import Source
from support.paths import ROOT

CALLER = """
import logging, os, sys, warnings
import numpy as np, rasterio
from rasterio.env import get_gdal_config, set_gdal_config

def state():
    ours = [entry for entry in warnings.filters if "Georeferenced" in entry[2].__name__]
    level = logging.getLogger("httpx").level
    return get_gdal_config("GDAL_CACHEMAX"), ours, level, dict(os.environ)

set_gdal_config("GDAL_CACHEMAX", 777 << 20)
with rasterio.open(sys.argv[1], opener=open) as dataset:
    before = state()
    from skewbox import Detector
    assert state() == before
    Detector().detect(sys.argv[1])
    assert get_gdal_config("GDAL_CACHEMAX") == 777 << 20
    assert (dataset.read_masks(1) == 0).sum() == 100 * 50
"""


def test_a_caller_keeps_its_cache_its_filters_and_its_own_openers(tmp_path):
    mask = np.full((100, 100), 255, np.uint8)
    mask[:50] = 0
    place = {"crs": "EPSG:32631", "transform": rasterio.Affine(0.3, 0, 500_000, 0, -0.3, 5_700_000)}
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=False):
        path = write_raster(tmp_path / "a.tif", paint(100, 100), mask=mask, **place)
    run = subprocess.run([sys.executable, "-c", CALLER, path], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr


def test_only_one_module_uses_private_names_of_rasterio_and_none_of_torch():
    users = set()
    for path in (p for top in ("model", "export", "service") for p in (ROOT / top).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            is_named = isinstance(node, ast.Attribute) and "(" not in ast.unparse(node)
            names = [ast.unparse(node)] if is_named else []
            if isinstance(node, ast.ImportFrom):
                names = [f"{node.module}.{alias.name}" for alias in node.names]
            for first, *rest in (name.split(".") for name in names):
                is_private = any(part[:1] == "_" and part[:2] != "__" for part in rest)
                if first in ("rasterio", "torch") and is_private:
                    users.add((first, path.relative_to(ROOT).as_posix()))
    assert users == {("rasterio", "service/io/gdal.py")}


def test_those_names_still_open_a_path_unparsed_serve_a_file_and_cover_gdals_errors(tmp_path):
    pixels = paint(60, 40)
    stored = write_raster(tmp_path / "a!b.tif", pixels).read_bytes()
    with published(lambda: io.BytesIO(stored), lambda: len(stored)) as served:
        for path in (str(tmp_path / "a!b.tif"), served):
            with open_checked(path, Source(tmp_path, "a"), DRIVERS) as dataset:
                np.testing.assert_array_equal(np.moveaxis(dataset.read(), 0, 2), pixels)
    with pytest.raises(GDAL_ERRORS):
        rasterio.warp.transform("EPSG:4326", "EPSG:32631", [0], [1000])


def test_a_thread_keeps_its_handle_until_another_is_wanted_or_its_work_fails():
    opened, thread = [], HandleThread("test")

    def run(key, work=lambda file: file):
        def opener():
            opened.append(io.StringIO(key))
            return opened[-1]

        return thread.submit(key, opener, work).result()

    assert run("a") is run("a") is not run("b")
    with pytest.raises(ZeroDivisionError):
        run("b", lambda file: 1 / 0)
    assert [file.closed for file in opened] == [True, True]
    last = run("b")
    thread.close()
    assert (len(opened), last.closed) == (3, True)
