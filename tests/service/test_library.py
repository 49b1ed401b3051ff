import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor

import geopandas
import numpy as np
import pytest
import rasterio
import shapely

from harness.painted import PaintRuntime, paint, search, write_raster
from skewbox import Detector
from skewbox.model.errors import ModelError, SkewboxError
from skewbox.service import library

PIXELS = paint(500, 400, [(100, 100, 60, 20, 0.4), (400, 300, 50, 16, -1)], [(250, 200, 40, 30, 0)])
PLACE = {"transform": rasterio.Affine(0.5, 0, 590_000, 0, -0.5, 5_750_000), "crs": "EPSG:32631"}


@pytest.fixture
def detector(monkeypatch):
    monkeypatch.setattr(library, "load_runtime", lambda *_, **__: PaintRuntime())
    return Detector()


@pytest.fixture
def scene(tmp_path):
    return write_raster(tmp_path / "scene.tif", PIXELS, **PLACE)


def test_a_path_gives_the_answer_of_the_pipeline(detector, painted, scene):
    result = detector.detect(str(scene), classes=["ship"], crs=32631)
    expected = search(painted, scene, classes="ship", crs="EPSG:32631")
    assert result.__geo_interface__["features"] == list(result) == expected["features"]
    assert (len(result), result.counts, result.crs) == (2, {"ship": 2}, "EPSG:32631")
    assert result.metadata | {"seconds": 0} == expected["metadata"] | {"seconds": 0}


def test_geopandas_takes_a_result(detector, scene):
    result = detector.detect(scene)
    taken = geopandas.GeoDataFrame.from_features(result, crs=result.crs)
    assert taken.crs == "EPSG:4326"
    assert taken.equals(result.to_geopandas()[taken.columns])
    nothing = detector.detect(paint(64, 64)).to_geopandas()
    assert (len(nothing), nothing.crs) == (0, None)
    assert "score" in nothing


@pytest.mark.parametrize("dtype", ["u1", "u2", ">u2", "i2", "i4", "i8", "f2", "f4", "f8"])
def test_an_array_gives_the_boxes_of_its_file(detector, scene, dtype):
    expected = list(detector.detect(scene))
    for pixels in (PIXELS, PIXELS.transpose(2, 0, 1)):
        assert list(detector.detect(pixels.astype(dtype), rescale=(0, 255), **PLACE)) == expected
    assert len(expected) == 3


def test_arrays_of_other_shapes(detector):
    grey = detector.detect(PIXELS[..., 0]).metadata
    assert (grey["width"], grey["height"], grey["bands"], grey["crs"]) == (500, 400, [1], "pixel")
    many = np.tile(PIXELS.astype("u2"), 7)
    assert len(detector.detect(many, band_axis=2, bands=(4, 5, 6))) == 3
    assert detector.detect(PIXELS[..., ::-1]).counts == {"ship": 1, "plane": 2}
    assert (
        detector.detect(PIXELS, **PLACE, output_crs=rasterio.CRS.from_epsg(3857)).crs == "EPSG:3857"
    )


def test_masked_pixels_are_not_searched(detector):
    masked = np.ma.array(PIXELS)
    masked[260:] = np.ma.masked
    assert detector.detect(masked).counts == {"ship": 1, "plane": 1}


def test_an_area_may_be_a_shape_a_mapping_or_a_frame(detector, scene, monkeypatch):
    asked = []
    monkeypatch.setattr(library.pipeline, "detect", lambda _, __, options: asked.append(options))
    corner = geopandas.GeoDataFrame(
        {"seen": [np.datetime64("2020-01-01")]},
        geometry=[shapely.box(590_000, 5_749_920, 590_080, 5_750_000)],
        crs=PLACE["crs"],
    )
    shape = corner.to_crs(4326).geometry[0]
    for aoi in (corner, shape, shape.__geo_interface__, shapely.to_geojson(shape)):
        detector.detect(scene, aoi=aoi)
        assert shapely.from_geojson(asked.pop().aoi).equals(shape)


@pytest.mark.parametrize(
    ("image", "options", "message"),
    [
        ("missing.tif", {}, "missing.tif"),
        (b"bytes", {}, "not a bytes"),
        ("scene.tif", PLACE, "records its own"),
        (PIXELS[None], {}, "has the shape"),
        (PIXELS[:0], {}, "has the shape"),
        (PIXELS > 0, {}, "holds bool"),
        (np.zeros((40, 50, 60)), {}, "band_axis"),
        (PIXELS, {"transform": PLACE["transform"]}, "give both"),
        (PIXELS, PLACE | {"transform": PLACE["transform"].to_gdal()}, "Affine"),
        (PIXELS, PLACE | {"crs": "nowhere"}, "crs: "),
        (PIXELS, {"crs": 32631}, "no location"),
        (PIXELS, {"minscore": 0.5}, "minscore is not a known"),
        (PIXELS, {"format": "csv"}, "when saving"),
    ],
)
def test_bad_input_is_named(detector, image, options, message):
    with pytest.raises(SkewboxError, match=message):
        detector.detect(image, **options)


def test_saving_goes_by_the_suffix_and_a_refusal_keeps_the_old_file(detector, scene, tmp_path):
    result = detector.detect(scene, crs="EPSG:32631")
    result.save(tmp_path / "new" / "a.gpkg")
    saved = geopandas.read_file(tmp_path / "new" / "a.gpkg")
    assert (len(saved), saved.crs) == (3, "EPSG:32631")
    result.save(tmp_path / "a.csv", format="dota")
    for name, message in (("a.csv", "cannot record"), ("a.shp", "names no format")):
        with pytest.raises(SkewboxError, match=message):
            result.save(tmp_path / name)
    assert (tmp_path / "a.csv").read_text().count(" ship 0\n") == 2


def test_calls_leave_no_thread_or_file(detector, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    before = set(threading.enumerate())
    with ThreadPoolExecutor(3) as pool:
        assert list(map(len, pool.map(detector.detect, [PIXELS] * 3))) == [3] * 3
    with pytest.raises(SkewboxError):
        detector.detect(PIXELS, bands=[9])
    assert set(threading.enumerate()) <= before
    assert not any(tmp_path.iterdir())


def test_a_missing_model_is_named(tmp_path):
    with pytest.raises(ModelError, match="no, such"):
        Detector(tmp_path / "no, such")


def test_a_script_with_the_bundled_model_exits_cleanly(scene):
    program = f"""
import sys, threading, skewbox.service
assert "numpy" not in sys.modules
from skewbox import Detector
detector = Detector(backend="onnxruntime")
print(detector.detect({str(scene)!r}).metadata["model"], threading.active_count())
"""
    run = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, timeout=120
    )
    assert (run.returncode, run.stdout, run.stderr) == (0, "nano 1\n", "")
