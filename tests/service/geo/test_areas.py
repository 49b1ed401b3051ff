"""`bbox` and `aoi`, against pyproj and shapely."""

import json

import numpy as np
import pyproj
import pytest
import shapely
from affine import Affine
from rasterio.control import GroundControlPoint
from rasterio.windows import Window

from harness.geometry import feature_boxes, matched_share
from harness.ground import PLACES
from harness.painted import paint, search, write_raster
from skewbox.service.core.errors import OptionError
from skewbox.service.raster.reader import SceneReader

SIDE = 3000
SHIPS = np.array(
    [(x, y, 70, 20, x + y) for x in range(75, SIDE, 150) for y in range(75, SIDE, 150)], float
)
PIXELS = paint(SIDE, SIDE, SHIPS)
TRIANGLE = shapely.Polygon([(420, 390), (1310, 520), (640, 1490)])
ACROSS_180 = "EPSG:32660", Affine(0.3, 0, 833_700, 0, -0.3, 1000)
PAST_180 = "EPSG:4326", Affine(3e-6, 0, 179.997, 0, -3e-6, -16)
ON_THE_POLE = "EPSG:3031", Affine(0.3, 0, -600, 0, -0.3, 600)


def saved(folder, crs, transform):
    return write_raster(folder / "scene.tif", PIXELS, crs=crs, transform=transform, tiled=True)


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("area"), *PLACES["utm"])


def on_earth(points, crs, transform, target="EPSG:4326"):
    convert = pyproj.Transformer.from_crs(crs, target, always_xy=True).transform
    return np.column_stack(convert(*(transform @ points.T)))


def as_geojson(shape, place, target="EPSG:4326"):
    return shapely.transform(shape, lambda p: on_earth(p, *place, target)).__geo_interface__


def assert_finds(answer, inside):
    assert 0 < len(answer["features"]) == inside.sum() < len(SHIPS)
    assert matched_share(SHIPS[inside], feature_boxes(answer), 0.85) == 1


@pytest.mark.parametrize("place", [*PLACES.values(), ACROSS_180, PAST_180, ON_THE_POLE])
def test_an_object_counts_if_its_centre_is_in_the_bbox(painted, tmp_path, place):
    longitudes, latitudes = on_earth(SHIPS[:, :2], *place).T
    corners = on_earth(np.array([[510.0, 470], [1390, 1170], [1390, 470]]), *place)
    corners[:, 0] = np.unwrap(corners[:, 0], period=360)
    (west, south), (east, north) = corners.min(axis=0), corners.max(axis=0)
    inside = ((longitudes - west) % 360 < east - west) & (south < latitudes) & (latitudes < north)
    bbox = (west + 180) % 360 - 180, south, (east + 180) % 360 - 180, north
    assert_finds(search(painted, saved(tmp_path, *place), bbox=bbox), inside)


def test_an_area_skips_the_reading_and_cuts_no_object(painted, scene, monkeypatch):
    read, windows = SceneReader.read, []
    monkeypatch.setattr(SceneReader, "read", lambda *a: windows.append(Window(*a[1:5])) or read(*a))
    aoi = as_geojson(shapely.Point(1425, 1425).buffer(5), PLACES["utm"])
    answer = search(painted, scene, aoi=json.dumps(aoi))
    assert_finds(answer, (SHIPS[:, :2] == 1425).all(axis=1))
    assert sum(window.width * window.height for window in windows) < SIDE**2 / 12


def test_an_aoi_as_gis_programs_save_it(painted, scene):
    holed = TRIANGLE.difference(shapely.box(600, 600, 800, 800))
    far = shapely.box(2600, 2600, 2900, 3500)
    features = [
        {"type": "Feature", "properties": {}, "geometry": geometry}
        for geometry in (
            as_geojson(shapely.MultiPolygon([holed]), PLACES["utm"], "EPSG:28992"),
            as_geojson(far, PLACES["utm"], "EPSG:28992"),
            None,
        )
    ]
    crs = {"type": "name", "properties": {"name": "urn:ogc:def:crs:EPSG::28992"}}
    aoi = "\ufeff" + json.dumps({"type": "FeatureCollection", "crs": crs, "features": features})
    assert_finds(search(painted, scene, aoi=aoi), shapely.contains_xy(holed | far, SHIPS[:, :2]))


def test_an_area_on_control_points_at_another_scale(painted, tmp_path):
    crs, transform = PLACES["rotated"]
    points = [GroundControlPoint(y, x, *(transform @ (x, y))) for x in (0, 900) for y in (0, 900)]
    path = write_raster(tmp_path / "a.tif", PIXELS, gcps=points, crs=crs)
    answer = search(
        painted, path, aoi=json.dumps(as_geojson(TRIANGLE, (crs, transform))), scale=1.5
    )
    assert_finds(answer, shapely.contains_xy(TRIANGLE, SHIPS[:, :2]))


def test_the_whole_world_is_all_of_a_scene_and_elsewhere_is_none(painted, scene):
    everything = search(painted, scene)["features"]
    assert search(painted, scene, bbox="-180,-90,180,90")["features"] == everything
    elsewhere = search(painted, scene, bbox="-100,30,-99,31")
    assert (elsewhere["features"], elsewhere["metadata"]["tiles"]) == ([], 0)
    assert "outside the image" in elsewhere["metadata"]["warnings"][0]


def test_the_stretch_is_the_whole_scenes_whatever_the_area(painted, tmp_path):
    deep = PIXELS.astype(np.uint16) * np.linspace(4, 16, SIDE).astype(np.uint16)[:, None]
    path = write_raster(tmp_path / "a.tif", deep)
    part, whole = (search(painted, path, bbox=box) for box in ("0,0,300,300", None))
    assert part["metadata"]["rescale"] == whole["metadata"]["rescale"]


def test_an_image_with_no_location_takes_an_area_in_pixels_only(painted, tmp_path):
    path = write_raster(tmp_path / "a.tif", PIXELS)
    both = search(painted, path, bbox="0,0,900,3000", aoi=shapely.to_geojson(TRIANGLE))
    assert_finds(both, shapely.contains_xy(TRIANGLE, SHIPS[:, :2]) & (SHIPS[:, 0] < 900))
    with pytest.raises(OptionError, match="no location"):
        search(painted, path, bbox="4.3,51.8,4.4,51.9")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"bbox": "1,2,3"}, "west,south,east,north"),
        ({"bbox": "5,52,6,51"}, "south below north"),
        ({"bbox": "6,51,5,52"}, "west before east"),
        ({"bbox": "700000,5749000,701000,5750000"}, "in degrees"),
        ({"aoi": shapely.to_geojson(shapely.box(7e5, 5.7e6, 8e5, 5.8e6))}, "crs member"),
        ({"aoi": shapely.to_geojson(shapely.Point(5, 52))}, "no polygon"),
        ({"aoi": '{"type":"Polygon","coordinates":[[[0,0],[NaN,1],[1,1],[0,0]]]}'}, "GeoJSON"),
        ({"aoi": '{"type":"Polygon","coordinates":[],"crs":{"type":"link"}}'}, "crs member"),
        ({"aoi": "POLYGON((0 0, 1 1, 1 0, 0 0))"}, "GeoJSON"),
        ({"aoi": "[" * 100_000}, "GeoJSON"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_an_unusable_area_is_refused_by_name(painted, scene, options, cause):
    with pytest.raises(OptionError, match=cause):
        search(painted, scene, **options)
