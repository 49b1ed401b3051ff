import numpy as np
import pyproj
import pytest
import shapely
from affine import Affine
from PIL import Image
from rasterio.control import GroundControlPoint
from rasterio.rpc import RPC

from harness.geometry import feature_boxes, matched_share
from harness.ground import GEOD, PLACES, assert_agrees_with_pyproj
from harness.painted import PaintRuntime, paint, search, write_raster
from skewbox.service.core.errors import OptionError, UnusableImageError
from skewbox.service.inference.batcher import Batcher

SHIPS = [(80 + 120 * i, 90 + 50 * i, 90, 24, i * np.pi / 6 - np.pi / 2) for i in range(6)]
PIXELS = paint(800, 450, SHIPS)


def placed(folder, crs, transform, pixels=PIXELS):
    return write_raster(folder / "scene.tif", pixels, crs=crs, transform=transform)


def shapes(answer):
    return [shapely.geometry.shape(feature["geometry"]) for feature in answer["features"]]


@pytest.mark.parametrize("place", PLACES)
def test_geometry_metres_and_azimuth_agree_with_pyproj(painted, tmp_path, place):
    answer = search(painted, placed(tmp_path, *PLACES[place]))
    assert matched_share(SHIPS, feature_boxes(answer), 0.9) == 1
    assert answer["metadata"]["gsd_m"] == pytest.approx(0.3, rel=0.02)
    assert (answer["metadata"]["crs"], answer["metadata"]["scale"]) == ("EPSG:4326", 1)
    assert_agrees_with_pyproj(answer, *PLACES[place])


def test_a_known_point_and_heading(painted, tmp_path):
    pixels = paint(200, 200, [(100, 100, 120, 30, -np.pi / 6)])
    answer = search(
        painted, placed(tmp_path, "EPSG:32631", Affine(1, 0, 499_900, 0, -1, 100), pixels)
    )
    np.testing.assert_allclose(shapes(answer)[0].centroid.coords[0], (3, 0), atol=2e-6)
    assert answer["features"][0]["properties"]["azimuth_deg"] == pytest.approx(60, abs=0.5)


def test_oblong_pixels_give_the_same_ground(painted, tmp_path):
    crs, transform = PLACES["utm"]
    square = search(painted, placed(tmp_path, crs, transform))
    stretched = placed(tmp_path, crs, transform @ Affine.scale(0.5, 1), PIXELS.repeat(2, axis=1))
    oblong = shapes(search(painted, stretched))
    assert len(oblong) == len(SHIPS)
    for shape in shapes(square):
        assert max(shape.intersection(o).area / shape.union(o).area for o in oblong) > 0.9


@pytest.mark.parametrize(
    ("crs", "transform"),
    [
        ("EPSG:4326", Affine(5e-6, 0, 179.999, 0, -5e-6, -16)),
        ("EPSG:32660", Affine(0.5, 0, 833_878.6, 0, -0.5, 1000)),
    ],
)
def test_a_box_on_the_antimeridian_is_split(painted, tmp_path, crs, transform):
    pixels = paint(400, 200, [(200, 60, 200, 30, 0.1), (340, 160, 60, 20, 0)])
    answer = search(painted, placed(tmp_path, crs, transform, pixels))
    split, beyond = sorted(shapes(answer), key=lambda shape: shape.geom_type)
    assert [round(part.centroid.x) for part in split.geoms] == [180, -180]
    assert all(part.exterior.is_ccw and part.length < 0.01 for part in split.geoms)
    assert -180 < beyond.bounds[0] < beyond.bounds[2] < -179.99
    sizes = [f["properties"]["length_m"] * f["properties"]["width_m"] for f in answer["features"]]
    assert GEOD.geometry_area_perimeter(split)[0] == pytest.approx(max(sizes), rel=1e-3)


def test_another_output_crs(painted, tmp_path):
    path = placed(tmp_path, *PLACES["utm"])
    default, dutch, pixel = (
        search(painted, path, crs=crs) for crs in (None, "epsg:28992", "pixel")
    )
    assert dutch["crs"]["properties"]["name"] == "urn:ogc:def:crs:EPSG::28992"
    convert = pyproj.Transformer.from_crs("EPSG:4326", "EPSG:28992", always_xy=True).transform
    expected = np.transpose(convert(*shapely.get_coordinates(shapes(default)).T))
    np.testing.assert_allclose(shapely.get_coordinates(shapes(dutch)), expected, atol=0.01)
    centres = shapely.get_coordinates(shapely.centroid(shapes(pixel)))
    np.testing.assert_allclose(centres, feature_boxes(default)[:, :2], atol=0.01)
    assert [f["properties"] for f in pixel["features"]] == [
        f["properties"] for f in default["features"]
    ]


def test_control_points_locate_like_the_transform_they_sample(painted, tmp_path):
    crs, transform = PLACES["rotated"]
    points = [GroundControlPoint(y, x, *(transform @ (x, y))) for x in (0, 800) for y in (0, 450)]
    answer = search(painted, write_raster(tmp_path / "gcps.tif", PIXELS, gcps=points, crs=crs))
    assert_agrees_with_pyproj(answer, crs, transform)


def test_rpcs_locate_at_their_own_height_or_the_one_given(painted, tmp_path):
    def terms(**named):
        return [named.get(name, 0.0) for name in ["one", "long", "lat", "height", *"x" * 16]]

    rpcs = RPC(
        height_off=2000,
        height_scale=500,
        lat_off=1.26,
        lat_scale=0.0027,
        long_off=103.8,
        long_scale=0.0027,
        line_off=0,
        line_scale=1000,
        samp_off=0,
        samp_scale=1000,
        line_num_coeff=terms(lat=-1),
        line_den_coeff=terms(one=1),
        samp_num_coeff=terms(long=1, height=0.2),
        samp_den_coeff=terms(one=1),
    )
    path = write_raster(tmp_path / "rpc.tif", PIXELS, rpcs=rpcs)
    answer = search(painted, path)
    crs, transform = PLACES["degrees"]
    # RPCs count from the centre of the first pixel.
    assert_agrees_with_pyproj(answer, crs, transform @ Affine.translation(-0.5, -0.5))
    assert "approximate" in answer["metadata"]["warnings"][0]

    # 250 m higher, these RPCs show the same ground 100 pixels to the right.
    higher = transform @ Affine.translation(-100.5, -0.5)
    west_half = (*(higher @ (0, 450)), *(higher @ (380, 0)))
    answer = search(painted, path, height=2250, bbox=west_half)
    assert_agrees_with_pyproj(answer, crs, higher)
    assert len(answer["features"]) == 3


def test_an_image_with_no_location_answers_in_pixels(painted, tmp_path):
    path = tmp_path / "plain.png"
    Image.fromarray(PIXELS).save(path)
    answer = search(painted, path)
    properties = answer["features"][0]["properties"]
    assert (answer["metadata"]["crs"], answer["metadata"]["gsd_m"]) == ("pixel", None)
    assert [properties[name] for name in ("length_m", "width_m", "azimuth_deg")] == [None] * 3
    sized = search(painted, path, gsd=0.5)["features"][0]["properties"]
    assert sized["length_m"] == pytest.approx(properties["length_px"] / 2, abs=0.01)
    with pytest.raises(OptionError, match="no location"):
        search(painted, path, crs="EPSG:4326")


def test_coordinates_without_a_system_are_not_taken_for_degrees(painted, tmp_path):
    metadata = search(painted, placed(tmp_path, None, PLACES["utm"][1]))["metadata"]
    assert metadata["crs"] == "pixel"
    assert "no coordinate system" in metadata["warnings"][0]


def test_metres_labelled_as_degrees_are_refused(painted, tmp_path):
    with pytest.raises(UnusableImageError, match="coordinate system"):
        search(painted, placed(tmp_path, "EPSG:4326", PLACES["utm"][1]))


@pytest.mark.parametrize(
    ("gsd", "scale", "warns"), [(0.04, 0.4, False), (1.1, 1, False), (3, 3, True)]
)
def test_imagery_is_resampled_into_the_models_range(painted, tmp_path, gsd, scale, warns):
    answer = search(painted, write_raster(tmp_path / "a.tif", PIXELS), gsd=gsd)
    assert (answer["metadata"]["scale"], bool(answer["metadata"]["warnings"])) == (scale, warns)
    assert matched_share(SHIPS, feature_boxes(answer), 0.75) == 1


@pytest.mark.parametrize(("gsd", "scale"), [(0.45, 1), (0.6, 1.5), (1, 2.5), (3, 4)])
def test_a_card_can_have_imagery_enlarged_within_its_range(tmp_path, gsd, scale):
    runtime = PaintRuntime()
    runtime.card = runtime.card.model_copy(update={"enlarge_to_m": 0.4})
    with Batcher(runtime) as batcher:
        answer = search(batcher, write_raster(tmp_path / "a.tif", PIXELS), gsd=gsd)
    assert (answer["metadata"]["scale"], bool(answer["metadata"]["warnings"])) == (scale, gsd > 1)
    assert matched_share(np.array(SHIPS), feature_boxes(answer), 0.85) == 1


def test_imagery_that_is_too_coarse_is_refused_unless_scale_is_set(painted, tmp_path):
    path = placed(tmp_path, "EPSG:32631", Affine(30, 0, 500_000, 0, -30, 5_000_000))
    with pytest.raises(OptionError, match="too coarse"):
        search(painted, path)
    assert len(search(painted, path, scale=1)["features"]) == len(SHIPS)


def test_the_answer_names_the_classes_that_are_too_small_to_see(tmp_path):
    runtime = PaintRuntime()
    runtime.card = runtime.card.model_copy(update={"classes": ("ship", "small-vehicle")})
    path = write_raster(tmp_path / "a.tif", PIXELS)
    with Batcher(runtime) as batcher:
        coarse, ships, fine, shrunk = (
            search(batcher, path, **options)["metadata"]
            for options in (
                {"gsd": 3},
                {"gsd": 3, "classes": "ship"},
                {"gsd": 0.3},
                {"gsd": 0.3, "scale": 0.1},
            )
        )
        runtime.card = runtime.card.model_copy(update={"class_lengths_m": {"ship": 8}})
        with pytest.raises(OptionError, match="too coarse"):
            search(batcher, path, gsd=3)
    assert coarse["unseen_classes"] == shrunk["unseen_classes"] == ["small-vehicle"]
    assert "small-vehicle" in coarse["warnings"][0]
    assert ships["unseen_classes"] == fine["unseen_classes"] == fine["warnings"] == []
