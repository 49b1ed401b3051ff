"""HTTP's and S3's own rules on errors, retries and credentials, against a server on loopback."""

import time

import pytest

from harness.remote import http_site
from skewbox.service.core.errors import UnusableImageError
from skewbox.service.io.fetching import fetch, keys_under

CONTENT = bytes(range(256)) * 40


@pytest.fixture
def site(tmp_path, monkeypatch):
    (tmp_path / "bucket").mkdir()
    (tmp_path / "bucket/a").write_bytes(CONTENT)
    with http_site(tmp_path) as site:
        monkeypatch.setenv("AWS_ENDPOINT_URL", site.url)
        monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
        monkeypatch.delenv("AWS_ACCESS_KEY_ID", raising=False)
        renew(site, "FIRST")
        yield site


def renew(site, key):
    text = f"[default]\naws_access_key_id={key}\naws_secret_access_key=testing\n"
    (site.folder / "credentials").write_text(text)


def read(url):
    return fetch(url, 100, 9000, None, [0], lambda: None).data


def test_the_payer_and_anonymous_settings_of_gdal_are_honoured(site, monkeypatch):
    monkeypatch.setenv("AWS_REQUEST_PAYER", "requester")
    assert read("s3://bucket/a") == CONTENT[100:9000]
    assert site.last_headers["x-amz-request-payer"] == "requester"
    assert "FIRST" in site.last_headers["Authorization"]
    monkeypatch.setenv("AWS_NO_SIGN_REQUEST", "YES")
    read("s3://bucket/a")
    assert "Authorization" not in site.last_headers


def test_an_expired_token_is_tried_again_with_the_renewed_one(site):
    read("s3://bucket/a")
    renew(site, "SECOND")
    site.refusals = [(400, b"<Error><Code>ExpiredToken</Code></Error>", {})]
    assert read("s3://bucket/a") == CONTENT[100:9000]
    assert "SECOND" in site.last_headers["Authorization"]


def test_a_listing_outlasts_one_503(site):
    listing = b"<ListBucketResult><Contents><Key>in/a.tif</Key></Contents></ListBucketResult>"
    site.refusals = [(503, b"", {}), (200, listing, {})]
    assert list(keys_under("s3://bucket/in", ValueError)) == ["a.tif"]


def test_retry_after_is_waited_for(site):
    site.refusals, started = [(429, b"", {"Retry-After": "1"})], time.monotonic()
    assert read(f"{site.url}/bucket/a") == CONTENT[100:9000]
    assert time.monotonic() - started >= 1


def test_short_ranges_are_joined_and_compressed_ones_refused(site):
    site.most_bytes = 1000
    assert read(f"{site.url}/bucket/a") == CONTENT[100:9000]
    site.refusals = [(200, b"packed", {"Content-Encoding": "gzip"})]
    with pytest.raises(UnusableImageError, match="gzip"):
        read(f"{site.url}/bucket/a")
