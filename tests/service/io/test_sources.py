"""Named paths: what they may reach, and what they may not."""

import os
import pickle
import shutil
from contextlib import ExitStack
from dataclasses import replace
from urllib.parse import unquote

import numpy as np
import pytest
import rasterio
import rasterio.shutil
from rasterio.crs import CRS
from rasterio.enums import Resampling
from rasterio.windows import Window

from harness.painted import write_raster
from harness.remote import http_site
from harness.sidecars import PIXELS, UTM, mosaic, read_all, write_sidecars
from skewbox.model.errors import SkewboxError
from skewbox.service.batch.inputs import fingerprint, is_folder, list_folder, source_in
from skewbox.service.core.addresses import normal_root
from skewbox.service.core.errors import (
    ChangedError,
    ForbiddenError,
    MissingError,
    TooLargeError,
    UnusableImageError,
)
from skewbox.service.core.limits import Limits, Supervisor, supervised
from skewbox.service.io.dataset import open_dataset, with_random_access
from skewbox.service.io.sources import Source, operator_source, requested_source


@pytest.fixture
def root(tmp_path):
    """Beside it lies a canary, which nothing may read."""
    write_raster(tmp_path / "canary.tif", np.full_like(PIXELS, 251))
    (tmp_path / "root").mkdir()
    write_raster(tmp_path / "root" / "a.tif", PIXELS)
    return tmp_path / "root"


def named(path, root):
    return requested_source(str(path), [normal_root(str(root))])


def test_paths_outside_look_alike_whether_or_not_they_exist(root):
    shutil.copytree(root, f"{root}-private")
    (root / "link.tif").symlink_to("../canary.tif")
    (root / "dangling.tif").symlink_to("../nothing.tif")
    (root / "up").symlink_to("..")
    (root / "loop").symlink_to("loop")
    for name in (
        *("../canary.tif", "../nothing.tif", "../root-private/a.tif", "link.tif", "dangling.tif"),
        *("up/canary.tif", "up/nothing.tif", "loop/../up/canary.tif", "a.tif\0"),
    ):
        for text in (name, f"{root}/{name}"):
            with pytest.raises(ForbiddenError, match="outside"):
                named(text, root)
    for name in ("nothing.tif", "%2e%2e/canary.tif", "x" * 5000):
        with pytest.raises(SkewboxError, match=r"does not exist|outside"):
            named(name, root)
    with pytest.raises(MissingError):
        named(root / "nothing.tif", root)
    with pytest.raises(ForbiddenError, match="SKEWBOX_INPUT_ROOTS"):
        requested_source(str(root / "a.tif"), [])
    for text in ("a.tif", root / "up/root/a.tif"):
        np.testing.assert_array_equal(read_all(named(text, root)), PIXELS)


ROOTS = [normal_root("https://Imagery.example:443/open data"), normal_root("s3://bucket/open/")]


@pytest.mark.parametrize(
    "url",
    [
        "https://imagery.example/open data-private/a.tif",
        "https://imagery.example/open%20data/../a.tif",
        "https://imagery.example/open%20data/%2E%2e/a.tif",
        "https://imagery.example/open%20data/..%2fa.tif",
        "https://imagery.example/open%20data/%252e%252e/a.tif",
        "https://imagery.example/open%20data/..\\a.tif",
        "https://imagery.example/open%20data/..;/a.tif",
        "https://imagery.example/?/open%20data/a.tif",
        "https://imagery.example.other.example/open%20data/a.tif",
        "https://imagery.example:8443/open%20data/a.tif",
        "https://imagery.example@other.example/open%20data/a.tif",
        "https://me:secret@imagery.example/open%20data/a.tif",
        "http://imagery.example/open%20data/a.tif?secret",
        "s3://bucket/opened/a.tif",
        "s3://bucket/open/../a.tif",
        "s3://bucket-2/open/a.tif",
        "/vsis3/bucket/open/a.tif",
        "file:///a.tif",
    ],
)
def test_a_url_outside_is_refused_before_any_connection(url):
    with pytest.raises(ForbiddenError) as refusal:
        requested_source(url, ROOTS)
    assert "secret" not in str(refusal.value)


def test_no_spelling_of_a_url_leads_outside():
    steps = ["..", ".", "%2e%2E", ".%2e", "%2F", "..%2F", "open%20data", "x", "", "%5c", "%252e"]
    random, accepted = np.random.default_rng(0), 0
    for _ in range(1500):
        path = "/".join(random.choice(steps, random.integers(1, 6)))
        try:
            url = requested_source(f"https://imagery.example/open%20data/{path}", ROOTS).path
        except ForbiddenError:
            continue
        accepted += 1
        decoded = unquote(unquote(url)).replace("\\", "/").removeprefix("https://imagery.example")
        assert f"{os.path.normpath(decoded)}/".lstrip("/").startswith("open data/"), path
    assert accepted > 100


def test_a_source_is_plain_data(root):
    signed = requested_source("https://imagery.example/open%20data/a.tif?sig=secret", ROOTS)
    assert "secret" not in repr(signed)
    upload = Source(
        root, "a", "upload", sidecars=((".wld", "a.pgw"),), limits=Limits(9), scratch=root
    )
    for source in (signed, upload, named("a.tif", root), operator_source("s3://bucket/a b.tif")):
        assert pickle.loads(pickle.dumps(source)) == source


def test_a_plain_mosaic_is_read_with_its_members_sidecars(root):
    (root / "tiles").mkdir()
    png = write_raster(root / "tiles" / "b c.png", PIXELS[::-1], driver="PNG")
    rasterio.shutil.copy(png, root / "inner.vrt", driver="VRT")
    (root / "m.vrt").write_text(mosaic(root / "a.tif", "tiles/b c.png", "inner.vrt"))
    expected = np.hstack([PIXELS, PIXELS[::-1], PIXELS[::-1]])
    for source in (named("m.vrt", root), operator_source(str(root / "m.vrt"))):
        np.testing.assert_array_equal(read_all(source), expected)
        before = fingerprint(source)
        assert fingerprint(source) == before
        os.utime(png, ns=(0, png.stat().st_mtime_ns + 1))
        assert fingerprint(source) != before


def test_a_mosaic_reaches_nothing_outside(root, tmp_path):
    canary, plain = tmp_path / "canary.tif", mosaic("a.tif")
    (root / "link.tif").symlink_to(canary)
    (root / "inner.vrt").write_text(mosaic(canary))
    with rasterio.open(shutil.copy(root / "a.tif", root / "b.tif"), "r+") as dataset:
        dataset.update_tags(ns="OVERVIEWS", OVERVIEW_FILE=str(canary))

    def with_band(attributes):
        return plain.replace("<VRTRasterBand", f"<VRTRasterBand {attributes}")

    with http_site(tmp_path) as site:
        url = f"{site.url}/canary.tif"
        (root / "map.xml").write_text(f"<GDAL_WMS><ServerUrl>{url}</ServerUrl></GDAL_WMS>")
        outside = (canary, "../canary.tif", "../nothing.tif", "link.tif", "inner.vrt", url)
        for text, cause in [
            *((mosaic(member), "outside") for member in (*outside, f"/vsicurl/{url}")),
            (mosaic(f"/vsisubfile/0,{canary}"), "not a plain path"),
            (mosaic(f"GTIFF_DIR:1:{canary}"), "not a plain path"),
            (mosaic(f"vrt://{canary}"), "not a plain path"),
            (mosaic("map.xml"), "not a GeoTIFF"),
            (mosaic("b.tif"), "OVERVIEW_FILE"),
            (mosaic("m.vrt"), "includes itself"),
            (mosaic("gone.tif"), "gone.tif, a member of m.vrt, is not a file"),
            (with_band('subClass="VRTRawRasterBand"'), "VRTRawRasterBand"),
            (with_band('subClass="VRTDerivedRasterBand"'), "VRTDerivedRasterBand"),
            (plain.replace("<VRTDataset", '<VRTDataset subClass="VRTWarpedDataset"'), "Warped"),
            (plain.replace("<SimpleSource", f'<SimpleSource SourceFilename="{canary}"'), "uses"),
            (mosaic(canary).replace("SourceFilename", "sourcefilename"), "uses sourcefilename"),
            (plain.replace("<VRTRasterBand", f"<SRS>{url}</SRS><VRTRasterBand", 1), "not WKT"),
        ]:
            (root / "m.vrt").write_text(text)
            with pytest.raises(SkewboxError, match=cause):
                read_all(named("m.vrt", root))
        assert site.requests == []


@pytest.mark.parametrize("ending", [".ovr", ".msk", ".aux.xml"])
def test_a_sidecar_reaches_nothing_outside(root, tmp_path, ending):
    sidecar, canary = root / f"a.tif{ending}", tmp_path / "canary.tif"
    item = f'<Metadata domain="OVERVIEWS"><MDI key="OVERVIEW_FILE">{canary}</MDI></Metadata>'
    sidecar.write_text(f"<PAMDataset>{item}</PAMDataset>" if "aux" in ending else mosaic(canary))
    with pytest.raises(SkewboxError, match=sidecar.name):
        read_all(named("a.tif", root))
    sidecar.unlink()
    sidecar.symlink_to(canary)
    with pytest.raises(ForbiddenError, match=sidecar.name):
        read_all(named("a.tif", root))


def test_overviews_and_a_mask_beside_a_path_are_used(root):
    with (
        rasterio.Env(TIFF_USE_OVR=True, GDAL_TIFF_INTERNAL_MASK=False),
        rasterio.open(root / "a.tif", "r+") as dataset,
    ):
        dataset.write_mask(PIXELS[..., 0] > 99)
        dataset.build_overviews([2])
    assert {"a.tif.ovr", "a.tif.msk"} <= {path.name for path in root.iterdir()}
    with open_dataset(named("a.tif", root)) as dataset:
        assert dataset.overviews(1) == [2]
        np.testing.assert_array_equal(dataset.read_masks(1) > 0, PIXELS[..., 0] > 99)


@pytest.mark.parametrize(
    ("name", "driver"), [("b.png", "PNG"), ("b.jpg", "JPEG"), ("B.TIF", "GTiff")]
)
@pytest.mark.parametrize("kind", ["world", "aux", "rpb"])
def test_a_location_beside_a_path_or_url_is_used(root, name, driver, kind):
    path = write_raster(root / name, PIXELS, driver=driver)
    write_sidecars(path, kind)
    with http_site(root) as site:
        for source in (named(name, root), *map(operator_source, (str(path), f"{site.url}/{name}"))):
            with open_dataset(source) as dataset:
                if kind == "rpb":
                    assert dataset.rpcs.lat_off == 52
                else:
                    assert dataset.crs.to_epsg() == CRS.from_user_input(UTM["crs"]).to_epsg()
                    assert dataset.transform.almost_equals(UTM["transform"])


def test_another_images_world_file_is_not_used(root):
    write_sidecars(write_raster(root / "a.jpg", PIXELS, driver="JPEG"), "world")
    with open_dataset(named("a.tif", root)) as dataset:
        assert dataset.transform.is_identity and not dataset.crs


def test_a_name_that_is_not_utf8_is_stored_and_read(root):
    path = (root / "a.tif").rename(root / os.fsdecode(b"caf\xe9.tif"))
    for folder in (named(root, root), operator_source(str(root))):
        source = pickle.loads(pickle.dumps(source_in(folder, *list_folder(folder))))
        assert source.path == path and source.name.isprintable()
        np.testing.assert_array_equal(read_all(source), PIXELS)


def test_a_file_that_changes_while_it_is_read_fails_by_name(root):
    with pytest.raises(ChangedError, match=r"a\.tif changed"), open_dataset(named("a.tif", root)):
        write_raster(root / "a.tif", PIXELS[:50])


def test_a_folder_is_listed_and_its_files_stay_confined(root):
    (root / "deep").mkdir()
    (root / "deep" / "link.tif").symlink_to(root.parent / "canary.tif")
    (root / "up").symlink_to("..")
    folder = named(root, root)
    assert is_folder(folder) and not is_folder(named("a.tif", root))
    assert list(list_folder(folder)) == ["a.tif", "deep/link.tif"]
    np.testing.assert_array_equal(read_all(source_in(folder, "a.tif")), PIXELS)
    with pytest.raises(ForbiddenError):
        read_all(source_in(folder, "deep/link.tif"))
    with pytest.raises(UnusableImageError, match="not a file"):
        read_all(folder)


def test_limits_at_opening(root):
    source = named("a.tif", root)
    picture = named(write_raster(root / "b.png", PIXELS, driver="PNG"), root)
    read_all(replace(source, limits=Limits(pixels=100)))
    for limited, setting in [
        (replace(picture, limits=Limits(pixels=100)), "MAX_PIXELS"),
        (replace(source, limits=Limits(bands=2)), "MAX_BANDS"),
        (replace(source, limits=Limits(block_bytes=100)), "MAX_BLOCK_BYTES"),
    ]:
        with pytest.raises(TooLargeError, match=setting):
            read_all(limited)


class Meter(Supervisor):
    def __init__(self):
        self.copied = self.held = self.peak = 0

    def reserve(self, size):
        self.copied, self.held = self.copied + max(size, 0), self.held + size
        self.peak = max(self.peak, self.held)


@pytest.mark.parametrize(
    ("bands", "profile"),
    [
        (3, {"compress": "deflate"}),
        (3, {"nodata": 7}),
        (3, {"mask": np.arange(1024 * 700).reshape(1024, 700) % 91 > 30}),
        (4, {"driver": "PNG"}),
        (3, {"driver": "JPEG"}),
    ],
    ids=["strips", "nodata", "mask", "alpha", "jpeg"],
)
def test_a_tiled_copy_reads_as_its_original_and_decodes_once(tmp_path, bands, profile):
    random, meter = np.random.default_rng(0), Meter()
    pixels = random.integers(0, 256, (1024, 700, bands), np.uint8)
    source = Source(
        write_raster(tmp_path / "a", pixels, **profile), "a", limits=Limits(cached_rows_bytes=250)
    )
    # Left alone, GDAL shrinks a JPEG in its decoder.
    original = rasterio.open(source.path, OVERVIEW_LEVEL="NONE")
    with original, supervised(meter), ExitStack() as stack:
        dataset = with_random_access(stack.enter_context(open_dataset(source)), source, stack)
        for top, side in zip(random.integers(0, 824, 20), [200, 90, 300, 200] * 5, strict=True):
            area = {"window": Window(top // 2, top, 200, 200), "out_shape": (side, side)}
            np.testing.assert_array_equal(
                *(
                    d.read((1, 2), resampling=Resampling.bilinear, **area)
                    for d in (dataset, original)
                )
            )
            np.testing.assert_array_equal(*(d.read_masks(1, **area) for d in (dataset, original)))
    assert (meter.copied, meter.held) == (pixels.size, 0)


def test_the_copy_of_strips_stays_small(tmp_path):
    pixels, meter = np.random.default_rng(0).integers(0, 256, (4000, 100, 1), np.uint8), Meter()
    limits = Limits(cached_rows_bytes=250, strip_copy_bytes=100_000)
    source = Source(write_raster(tmp_path / "a.tif", pixels), "a", limits=limits)
    with supervised(meter), ExitStack() as stack:
        dataset = with_random_access(stack.enter_context(open_dataset(source)), source, stack)
        rows = [dataset.read(1, window=Window(0, top, 100, 200)) for top in range(0, 4000, 200)]
    np.testing.assert_array_equal(np.vstack(rows), pixels[..., 0])
    assert 0 < meter.peak <= 100_000
