"""URLs, read from real HTTP and S3 servers on loopback."""

import itertools
import logging
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from rasterio.windows import Window

from harness.painted import write_raster
from harness.remote import http_site, s3_server
from harness.sidecars import PIXELS, UTM, mosaic, read_all
from skewbox.service.batch.inputs import fingerprint, is_folder, list_folder, source_in
from skewbox.service.core.errors import (
    ChangedError,
    ForbiddenError,
    MissingError,
    TransientError,
    UnusableImageError,
)
from skewbox.service.core.limits import Limits
from skewbox.service.io import fetching
from skewbox.service.io.sources import operator_source, requested_source

LARGE = np.random.default_rng(0).integers(0, 256, (2048, 3072, 3), np.uint8)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    (folder / "open").mkdir()
    # Newer versions of GDAL would otherwise store each band apart.
    layout = {"blocksize": 256, "compress": "NONE", "interleave": "pixel"}
    write_raster(folder / "open/cog.tif", LARGE, driver="COG", **layout, **UTM)
    write_raster(folder / "open/a b.tif", PIXELS, **UTM)
    write_raster(folder / "private.tif", PIXELS, **UTM)
    return folder


NO_WAITS = Limits(retry_seconds=(0, 0))


@pytest.fixture
def site(folder):
    with http_site(folder) as site:
        site.source = lambda name: requested_source(
            f"{site.url}/open/{name}", [f"{site.url}/open"], NO_WAITS
        )
        yield site


def test_a_window_fetches_little_and_a_scene_takes_few_requests(site, folder):
    size = (folder / "open/cog.tif").stat().st_size
    window = read_all(site.source("cog.tif"), window=Window(1000, 1000, 400, 400))
    np.testing.assert_array_equal(window, LARGE[1000:1400, 1000:1400])
    assert site.sent < size / 8
    site.sent, site.requests = 0, []
    np.testing.assert_array_equal(read_all(site.source("cog.tif")), LARGE)
    assert len(site.requests) < 15
    assert site.sent < size


@pytest.mark.parametrize("driver", ["GTiff", "PNG", "JPEG", "WEBP", "BMP", "JP2OpenJPEG", "NITF"])
def test_each_format_reads_as_it_does_locally_alone_or_in_a_mosaic(site, folder, driver):
    path = write_raster(folder / "open" / driver, PIXELS, driver=driver)
    (folder / "open/m.vrt").write_text(
        mosaic(driver, "a b.tif", f"/vsicurl/{site.url}/open/{driver}")
    )
    expected = read_all(operator_source(str(path)))
    np.testing.assert_array_equal(read_all(site.source(driver)), expected)
    np.testing.assert_array_equal(
        read_all(site.source("m.vrt")), np.hstack([expected, PIXELS, expected])
    )


def test_many_threads_read_at_once(site, folder):
    (folder / "open/m.vrt").write_text(mosaic("a b.tif"))
    with ThreadPoolExecutor(8) as pool:
        for pixels in pool.map(read_all, [site.source("a b.tif"), site.source("m.vrt")] * 30):
            np.testing.assert_array_equal(pixels, PIXELS)


def test_redirects_and_members_stay_inside_the_roots(site, folder):
    with http_site(folder) as canary:
        site.redirects = {
            "/open/inside": "a%20b.tif",
            "/open/up": "../private.tif",
            "/open/away": f"{canary.url}/open/cog.tif",
            "/open/loop": "loop",
        }
        (folder / "open/m.vrt").write_text(mosaic("../private.tif"))
        np.testing.assert_array_equal(read_all(site.source("inside")), PIXELS)
        for name in ("up", "away", "m.vrt"):
            with pytest.raises(ForbiddenError, match="outside"):
                read_all(site.source(name))
        with pytest.raises(UnusableImageError, match="redirects more than"):
            read_all(site.source("loop"))
        assert canary.requests == []
    assert "/private.tif" not in site.requests
    np.testing.assert_array_equal(read_all(operator_source(f"{site.url}/open/up")), PIXELS)


@pytest.mark.parametrize("after", [0, 1, 3])
def test_a_dropped_connection_is_a_passing_fault(site, after, caplog):
    caplog.set_level(logging.INFO)
    site.drops = lambda: len(site.requests) > after
    with pytest.raises(TransientError, match=r"cog\.tif") as fault:
        read_all(site.source("cog.tif?signature=secret"))
    assert "secret" not in str(fault.value) + caplog.text
    assert site.requests[-1].endswith("?signature=secret")
    site.drops = itertools.cycle([True, False]).__next__
    np.testing.assert_array_equal(read_all(site.source("cog.tif")), LARGE)


def test_a_file_that_changes_or_is_missing_fails_by_name(site, folder):
    before = fingerprint(site.source("cog.tif"))
    site.on_request = lambda: os.utime(folder / "open/cog.tif", (0, len(site.requests)))
    with pytest.raises(ChangedError, match=r"cog\.tif changed"):
        read_all(site.source("cog.tif"))
    site.on_request = lambda: None
    assert fingerprint(site.source("cog.tif")) != before
    with pytest.raises(MissingError, match=r"gone\.tif"):
        read_all(site.source("gone.tif"))


def test_a_server_without_ranges_serves_small_files_only(site, monkeypatch):
    site.ranges = False
    np.testing.assert_array_equal(read_all(site.source("cog.tif")), LARGE)
    assert len(site.requests) == 1
    monkeypatch.setattr(fetching, "MAX_WHOLE_BYTES", 1 << 20)
    with pytest.raises(UnusableImageError, match="range requests"):
        read_all(site.source("cog.tif"))


def test_s3(folder, monkeypatch, tmp_path):
    with s3_server() as (client, environment), http_site(tmp_path) as metadata:
        environment |= {
            "AWS_EC2_METADATA_SERVICE_ENDPOINT": metadata.url,
            "AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "none"),
            "AWS_CONFIG_FILE": str(tmp_path / "none"),
        }
        for name, value in environment.items():
            monkeypatch.setenv(name, value)

        def put(key, body, **options):
            client.put_object(Bucket="scenes", Key=key, Body=body, **options)

        def source(key):
            return requested_source(f"s3://scenes/{key}", ["s3://scenes/open"])

        small = (folder / "open/a b.tif").read_bytes()
        client.create_bucket(Bucket="scenes")
        put("open/cog.tif", (folder / "open/cog.tif").read_bytes())
        put("open/deep/a b+%20.tif", small, ACL="public-read")
        put("open/m.vrt", mosaic("deep/a b+%20.tif", "/vsis3/scenes/open/deep/a b+%20.tif"))
        put("opened.tif", small)
        np.testing.assert_array_equal(read_all(source("open/cog.tif")), LARGE)
        np.testing.assert_array_equal(read_all(source("open/m.vrt")), np.hstack([PIXELS] * 2))
        assert is_folder(source("open")) and not is_folder(source("open/cog.tif"))
        assert list(list_folder(source("open"))) == ["cog.tif", "deep/a b+%20.tif", "m.vrt"]
        with pytest.raises(MissingError):
            read_all(source("open/gone.tif"))
        before = fingerprint(source("open/m.vrt"))
        put("open/deep/a b+%20.tif", small + b"\0", ACL="public-read")
        assert fingerprint(source("open/m.vrt")) != before

        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_EC2_METADATA_DISABLED"):
            monkeypatch.delenv(name)
        public = source_in(source("open/"), "deep/a b+%20.tif")
        np.testing.assert_array_equal(read_all(public), PIXELS)
        with pytest.raises(ForbiddenError, match="credentials"):
            read_all(source("open/cog.tif"))
        assert metadata.requests == []
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    with pytest.raises(TransientError):
        read_all(replace(public, limits=NO_WAITS))
