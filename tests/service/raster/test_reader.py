"""However a picture is stored, the right colours reach the model."""

import numpy as np
import pytest
import rasterio
import rasterio.shutil
from PIL import Image

from harness.painted import paint, search, write_raster
from skewbox.service.core.errors import (
    OptionError,
    UnknownFormatError,
    UnusableImageError,
)
from skewbox.service.core.limits import Limits
from skewbox.service.io.sources import Source
from skewbox.service.raster.reader import open_scene

SHIPS = [(60, 50, 70, 20, 0.5), (220, 140, 90, 30, -1)]
RGB = paint(300, 200, SHIPS, planes=[(70, 150, 50, 40, 0)])
INFRARED = np.random.default_rng(0).integers(0, 200, (200, 300, 1), dtype=np.uint8)
OPAQUE = np.full((200, 300, 1), 255, np.uint8)
HOLE = np.s_[10:40, 200:280]


def pixels_of(path, kind="upload", **options):
    with open_scene(Source(path, path.name, kind), **options) as scene:
        return scene.read(0, 0, scene.width, scene.height)


def with_hole(pixels, value):
    pixels = pixels.copy()
    pixels[HOLE] = value
    return pixels


LOSSLESS = {
    "striped": (RGB, {}),
    "tiled bigtiff": (RGB, {"tiled": True, "bigtiff": "yes", "compress": "deflate"}),
    "png": (RGB, {"driver": "PNG"}),
    "bmp": (RGB, {"driver": "BMP"}),
    "webp": (RGB, {"driver": "WEBP", "lossless": True}),
    "nitf": (RGB, {"driver": "NITF"}),
    "jpeg 2000": (RGB, {"driver": "JP2OpenJPEG", "reversible": True, "quality": 100}),
    "rgba": (np.dstack([RGB, OPAQUE]), {"tags": "red green blue alpha"}),
    "infrared": (np.dstack([RGB, INFRARED]), {"tags": "red green blue undefined"}),
    "infrared tagged as alpha": (np.dstack([RGB, INFRARED]), {"tags": "red green blue alpha"}),
    "blue first by tags": (RGB[..., ::-1], {"tags": "blue green red"}),
    "blue first by names": (RGB[..., ::-1], {"names": ("B2 (Blue)", "green", "Red band")}),
    "five named bands": (
        np.dstack([INFRARED, RGB[..., ::-1], INFRARED]),
        {"names": ("coastal blue", "blue", "green", "red", "red edge")},
    ),
}


@pytest.mark.parametrize("form", LOSSLESS)
def test_lossless_forms_give_identical_pixels(tmp_path, form):
    pixels, profile = LOSSLESS[form]
    np.testing.assert_array_equal(pixels_of(write_raster(tmp_path / "a", pixels, **profile)), RGB)


MASKED = {
    "nodata": (with_hole(RGB, 255), {"nodata": 255}),
    "alpha": (np.dstack([RGB, with_hole(OPAQUE, 0)]), {"tags": "red green blue alpha"}),
    "mask": (RGB, {"mask": with_hole(OPAQUE, 0)[..., 0]}),
    "nan": (with_hole(RGB.astype(np.float32), np.nan), {}),
    "float nodata": (with_hole(RGB.astype(np.float32), 3.4e38), {"nodata": 3.4e38}),
}


@pytest.mark.parametrize("form", MASKED)
def test_invalid_pixels_are_black(tmp_path, form):
    pixels, profile = MASKED[form]
    path = write_raster(tmp_path / "a.tif", pixels, **profile)
    np.testing.assert_array_equal(pixels_of(path, rescale=(0, 255)), with_hole(RGB, 0))


FILLS = {
    "float32": [np.finfo("float32").min, np.finfo("float32").max, -9999, -1, np.nan, 0],
    "float64": [np.finfo("float64").min, -99999, -np.inf, 9999],
    "int16": [-9999, -32768, -1, 32767],
    "uint16": [65535, 0],
    "int32": [-(2**31), 2**31 - 1],
}


@pytest.mark.parametrize(("dtype", "fill"), [(k, fill) for k in FILLS for fill in FILLS[k]])
def test_a_collar_of_any_usual_fill_reads_as_one_that_is_masked(tmp_path, dtype, fill):
    random = np.random.default_rng(len(f"{dtype}{fill}"))
    rows, columns = np.indices(RGB.shape[:2])
    collar = rows * random.uniform(0.5, 2) + columns < random.integers(60, 120)
    collar = collar[:: random.choice([1, -1]), :: random.choice([1, -1])]
    values = RGB.astype(dtype) * 8 + 100
    masked = write_raster(tmp_path / "a.tif", values, mask=np.uint8(255) * ~collar)
    values[collar] = fill
    # A tag that was printed with too few digits.
    for nodata in (None, *[-3.4e38] * (dtype == "float32" and bool(fill < -1e38))):
        path = write_raster(tmp_path / "b.tif", values, nodata=nodata)
        np.testing.assert_array_equal(pixels_of(path), pixels_of(masked))


def test_white_objects_stay_white_where_white_is_fill(tmp_path):
    cars = RGB.copy()
    cars[100:108, 20:36] = 255
    path = write_raster(tmp_path / "a.tif", with_hole(cars, 255), nodata=255)
    np.testing.assert_array_equal(pixels_of(path), with_hole(cars, 0))
    Image.fromarray(with_hole(cars, (255, 0, 255))).save(
        tmp_path / "a.png", transparency=(255, 0, 255)
    )
    np.testing.assert_array_equal(pixels_of(tmp_path / "a.png"), with_hole(cars, 0))


@pytest.mark.parametrize("tiled", [False, True])
def test_a_min_is_white_tiff_looks_as_it_does_in_pillow(tmp_path, tiled):
    path = write_raster(tmp_path / "a.tif", RGB[..., :1], photometric="miniswhite", tiled=tiled)
    np.testing.assert_array_equal(pixels_of(path), np.asarray(Image.open(path).convert("RGB")))


def test_a_vrt_with_a_member_cut_short_is_refused(tmp_path):
    noise = np.random.default_rng(0).integers(0, 255, (1024, 1024, 1), np.uint8)
    left, right = (write_raster(tmp_path / f"{n}.tif", noise, compress="deflate") for n in "lr")
    right.write_bytes(right.read_bytes()[:500_000])
    sources = "".join(
        f'<SimpleSource><SourceFilename relativeToVRT="1">{path.name}</SourceFilename>'
        '<SourceBand>1</SourceBand><SrcRect xOff="0" yOff="0" xSize="1024" ySize="1024"/>'
        f'<DstRect xOff="{x}" yOff="0" xSize="1024" ySize="1024"/></SimpleSource>'
        for x, path in ((0, left), (1024, right))
    )
    (tmp_path / "a.vrt").write_text(
        '<VRTDataset rasterXSize="2048" rasterYSize="1024">'
        f'<VRTRasterBand dataType="Byte" band="1">{sources}</VRTRasterBand></VRTDataset>'
    )
    with pytest.raises(UnusableImageError, match="damaged"):
        pixels_of(tmp_path / "a.vrt", "operator")


@pytest.mark.parametrize(
    ("mode", "name"),
    [
        ("L", "a.png"),
        ("LA", "a.png"),
        ("1", "a.png"),
        ("1", "a.tif"),
        ("P", "a.png"),
        ("P", "a.tif"),
        ("CMYK", "a.jpg"),
        ("CMYK", "a.tif"),
        ("RGB", "a.jpg"),
    ],
)
def test_colour_modes_look_as_they_do_in_pillow(tmp_path, mode, name):
    Image.fromarray(RGB).convert(mode).save(tmp_path / name)
    expected = np.asarray(Image.open(tmp_path / name).convert("RGB"))
    assert np.abs(pixels_of(tmp_path / name).astype(int) - expected).mean() < 1


def test_a_picture_too_large_for_pillow_still_opens(tmp_path, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    for name in ("a.jpg", "a.png", "a.tif", "a.webp"):
        Image.fromarray(RGB).save(tmp_path / name)
        with open_scene(Source(tmp_path / name, name)) as scene:
            assert scene.width == 300


def test_open_sea_stays_flat(tmp_path):
    sea = np.random.default_rng(0).normal(400, 4, (500, 500, 1)).astype(np.uint16)
    assert pixels_of(write_raster(tmp_path / "sea.tif", sea)).std() < 3


def test_a_scene_of_nodata_alone_is_empty(painted, tmp_path):
    path = write_raster(
        tmp_path / "void.tif", np.full((300, 300, 1), -9999, np.int16), nodata=-9999
    )
    answer = search(painted, path)
    assert (answer["features"], answer["metadata"]["tiles"]) == ([], 0)


def test_an_area_over_nodata_says_that_nothing_was_seen(painted, tmp_path):
    path = write_raster(tmp_path / "a.tif", with_hole(RGB, 7), nodata=7)
    for bbox, is_void in (("205,12,275,38", True), ("150,12,275,38", False)):
        warnings = search(painted, path, bbox=bbox)["metadata"]["warnings"]
        assert ("nothing was seen" in str(warnings)) == is_void


def test_vendors_metadata_gives_the_band_order(tmp_path):
    eight = np.dstack([INFRARED, RGB[..., 2], RGB[..., 1], INFRARED, RGB[..., 0], *[INFRARED] * 3])
    four = np.dstack([RGB[..., ::-1], INFRARED])
    for name, pixels in (("maxar 8", eight), ("maxar 4", four), ("wavelengths", eight)):
        path = write_raster(tmp_path / f"{name}.tif", pixels.astype(np.uint16))
        with rasterio.open(path, "r+") as dataset:
            if name == "wavelengths":
                for band, length in enumerate([427, 478, 546, 608, 659, 724, 833, 949], start=1):
                    dataset.update_tags(band, "IMAGERY", CENTRAL_WAVELENGTH_UM=length / 1000)
            else:
                dataset.update_tags(TIFFTAG_COPYRIGHT="(C) COPYRIGHT 2016 DigitalGlobe, Inc.")
        np.testing.assert_array_equal(pixels_of(path, rescale=(0, 255)), RGB)


def test_untagged_bands_are_asked_for(tmp_path):
    path = write_raster(tmp_path / "a.tif", np.dstack([RGB[..., ::-1], INFRARED]).astype(np.uint16))
    with pytest.raises(OptionError, match="set bands"):
        pixels_of(path)
    with pytest.raises(OptionError, match="no band 5"):
        pixels_of(path, bands=(5,))
    np.testing.assert_array_equal(pixels_of(path, bands=(3, 2, 1), rescale=(0, 255)), RGB)


def test_a_large_png_is_copied_once_and_the_copy_is_removed(tmp_path):
    Image.fromarray(RGB).save(tmp_path / "a.png")
    with open_scene(
        Source(
            tmp_path / "a.png", "a.png", limits=Limits(cached_rows_bytes=50_000), scratch=tmp_path
        )
    ) as scene:
        assert len(list(tmp_path.rglob("*.tif"))) == 1
        np.testing.assert_array_equal(scene.read(0, 0, 300, 200), RGB)
    assert [path.name for path in tmp_path.iterdir()] == ["a.png"]


@pytest.mark.parametrize("driver", ["GTiff", "PNG", "JPEG", "WEBP", "BMP", "JP2OpenJPEG", "NITF"])
@pytest.mark.parametrize("share", [0.002, 0.5, 0.95])
def test_a_truncated_file_is_refused(tmp_path, driver, share):
    path = write_raster(tmp_path / "a", RGB, driver=driver)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * share)])
    with pytest.raises((UnusableImageError, UnknownFormatError)) as refusal:
        pixels_of(path)
    assert str(tmp_path) not in str(refusal.value)


@pytest.mark.parametrize("interleave", ["pixel", "band"])
@pytest.mark.parametrize("tiled", [True, False])
def test_a_tiff_cut_anywhere_is_not_taken_for_a_sparse_one(painted, tmp_path, tiled, interleave):
    blocks = {"blockxsize": 16, "blockysize": 16} if tiled else {"blockysize": 1}
    path = write_raster(tmp_path / "a.tif", RGB, tiled=tiled, interleave=interleave, **blocks)
    whole = path.read_bytes()
    for length in [*range(150, 6000, 61), len(whole) // 2, len(whole) - 300]:
        path.write_bytes(whole[:length])
        with pytest.raises((UnusableImageError, UnknownFormatError)):
            search(painted, path)


@pytest.mark.parametrize("layout", [{"blockysize": 1}, {"tiled": True, "blockysize": 16}])
def test_a_tiff_that_ends_with_its_index_is_read_rightly_or_refused(tmp_path, layout):
    path = write_raster(tmp_path / "a.tif", RGB, blockxsize=16, **layout)
    with rasterio.open(path, "r+") as dataset:
        dataset.update_tags(TIFFTAG_ARTIST="moves the index to the end")
    whole, refused = path.read_bytes(), 0
    for cut in range(1, 1500, 23):
        path.write_bytes(whole[:-cut])
        try:
            np.testing.assert_array_equal(pixels_of(path), RGB)
        except (UnusableImageError, UnknownFormatError):
            refused += 1
    assert refused


def test_radar_samples_are_refused_by_name(tmp_path):
    with pytest.raises(UnusableImageError, match="complex"):
        pixels_of(write_raster(tmp_path / "sar.tif", np.ones((9, 9, 1), np.complex64)))


def test_only_a_named_path_may_be_a_vrt(tmp_path):
    rasterio.shutil.copy(write_raster(tmp_path / "private.tif", RGB), tmp_path / "a", driver="VRT")
    np.testing.assert_array_equal(pixels_of(tmp_path / "a", kind="operator"), RGB)
    with pytest.raises(UnknownFormatError):
        pixels_of(tmp_path / "a")


def test_an_upload_cannot_borrow_another_files_pixels_as_its_overview(tmp_path):
    private = write_raster(tmp_path / "private.tif", RGB)
    path = write_raster(tmp_path / "a.tif", np.zeros((400, 600, 3), np.uint8))
    with rasterio.open(path, "r+") as dataset:
        dataset.update_tags(ns="OVERVIEWS", OVERVIEW_FILE=str(private))
    with rasterio.open(path) as unguarded:
        assert unguarded.read(out_shape=(200, 300)).any()
    with pytest.raises(UnusableImageError, match="OVERVIEW_FILE"):
        pixels_of(path)


@pytest.mark.parametrize("seed", range(8))
def test_an_enlarged_window_agrees_with_pillow_in_floating_point(tmp_path, seed):
    rng = np.random.default_rng(seed)
    pixels = rng.integers(0, 256, (61, 83, 3), dtype=np.uint8)
    # Every second window reaches the image's edges.
    start = seed % 2 * rng.uniform(0, 25, 2)
    end = np.array([83, 61]) - seed % 2 * rng.uniform(0, 25, 2)
    size = np.ceil((end - start) * rng.uniform(1.05, 4, 2)).astype(int).tolist()
    bands = [Image.fromarray(band.astype(np.float32)) for band in np.moveaxis(pixels, 2, 0)]
    expected = np.dstack([b.resize(size, Image.Resampling.BILINEAR, (*start, *end)) for b in bands])
    with open_scene(Source(write_raster(tmp_path / "a.tif", pixels), "a.tif")) as scene:
        enlarged = scene.read(*start, *(end - start), shape=size[::-1])
    np.testing.assert_allclose(enlarged, expected, atol=1.5)
