"""Paths, URLs, sidecars, formats and fairness, through a real server on loopback."""

import json
import pickle
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
from rasterio.crs import CRS

from harness.geometry import random_boxes
from harness.painted import paint, write_raster
from harness.processes import assert_problem, serving, wait_until
from harness.remote import http_site
from harness.sidecars import UTM, mosaic, read_all, write_sidecars
from skewbox.service.api.multipart import UploadParts
from skewbox.service.api.responses import file_headers
from skewbox.service.core.errors import ClientLeftError, NoRoomError, TooLargeError
from skewbox.service.core.limits import AdmissionControl, AdmittedRequest, Limits, Quota, QuotaShare
from skewbox.service.inference.options import DetectOptions
from skewbox.service.inference.pipeline import detect
from skewbox.service.io.sources import Source
from skewbox.service.writers import FORMATS

PICTURE = paint(250, 250, random_boxes(0, 20, 250))
LOW = {"min_score": 0.05}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("inputs") / "root"
    root.mkdir()
    for path in (root / "a.tif", root.parent / "canary.tif"):
        write_raster(path, PICTURE, **UTM)
    return root


@pytest.fixture(scope="module")
def site(root):
    with http_site(root.parent) as site:
        yield site


@pytest.fixture(scope="module")
def server(root, site, tmp_path_factory):
    settings = {
        "SKEWBOX_INPUT_ROOTS": f"{root}, {site.url}/root",
        "SKEWBOX_MAX_SCENES": "1",
        "SKEWBOX_MAX_STALL_SECONDS": "2",
        "SKEWBOX_MAX_TEMPORARY_BYTES": "20000000",
    }
    with serving(tmp_path_factory.mktemp("data"), **settings) as server:
        yield server


def ask(server, url, parameters=LOW, **request):
    return server.client.post("/detect", params={"url": str(url), **parameters}, **request)


def send(server, *paths, field="sidecar", **parameters):
    fields = ["image"] + [field] * (len(paths) - 1)
    files = [(f, (path.name, path.read_bytes())) for f, path in zip(fields, paths, strict=True)]
    return server.client.post("/detect", files=files, params=LOW | parameters)


def test_a_path_and_a_url_give_an_uploads_boxes(server, root, site):
    features = server.detect(root / "a.tif", **LOW)["features"]
    assert features
    for url in (root / "a.tif", "a.tif", f"{site.url}/root/a.tif?signature=secret"):
        assert ask(server, url).json()["features"] == features
    assert "secret" not in (server.data_dir / "log").read_text()
    assert server.temporary_files() == []


def test_a_url_is_refused_by_cause(server, root, site):
    site.requests.clear()
    for url in (root / "../canary.tif", root / "../gone.tif", f"{site.url}/canary.tif"):
        assert_problem(ask(server, url), 403, "outside")
    assert site.requests == []
    for url in (root / "gone.tif", f"{site.url}/root/gone.tif"):
        assert_problem(ask(server, url), 404, "gone.tif does not exist")
    for body in ({"files": {"image": b"II"}}, {"content": b"II*\0"}):
        assert_problem(ask(server, "a.tif", **body), 422, "only the form field aoi")
    site.drops = lambda: True
    dropped = ask(server, f"{site.url}/root/a.tif")
    site.drops = lambda: False
    assert_problem(dropped, 503, "connection")
    assert "retry-after" in dropped.headers


def test_an_area_of_interest_is_taken_as_text_or_a_file(server, root):
    features = ask(server, "a.tif").json()["features"]
    x, y = np.mean(features[0]["geometry"]["coordinates"][0][:4], axis=0)
    ring = [[x + dx, y + dy] for dx, dy in np.array([[-1, -1], [1, -1], [0, 1], [-1, -1]]) * 1e-4]
    aoi, image = json.dumps({"type": "Polygon", "coordinates": [ring]}), root / "a.tif"
    answers = [
        ask(server, "a.tif", data={"aoi": aoi}),
        ask(server, "a.tif", files={"aoi": ("area.geojson", aoi.encode("utf-8-sig"))}),
        server.client.post(
            "/detect", params=LOW, data={"aoi": aoi}, files={"image": image.read_bytes()}
        ),
    ]
    (count,) = {len(answer.raise_for_status().json()["features"]) for answer in answers}
    assert 0 < count < len(features)
    assert_problem(ask(server, "a.tif", files={"aoi": b" " * (9 << 20)}), 413, "aoi is over")


@pytest.mark.parametrize(("kind", "field"), [("world", "image"), ("world", "world"), ("aux", "x")])
def test_uploaded_sidecars_place_a_picture(server, root, tmp_path, kind, field):
    path = write_raster(tmp_path / "Harbour 1.png", PICTURE, driver="PNG")
    answer = send(server, path, *write_sidecars(path, kind), field=field).json()
    assert answer["features"] == ask(server, "a.tif").json()["features"]


def test_uploaded_rpcs_place_a_picture(server, tmp_path):
    path = write_raster(tmp_path / "a.jpg", PICTURE, driver="JPEG", quality=100)
    answer = send(server, path, *write_sidecars(path, "rpb"), field="rpb").json()
    corner = answer["features"][0]["geometry"]["coordinates"][0][0]
    np.testing.assert_allclose(corner, [4, 52], atol=0.002)


def test_a_sidecar_that_cannot_be_used_is_refused_by_name(server, root, site, tmp_path):
    plain, located = write_raster(tmp_path / "a.png", PICTURE, driver="PNG"), root / "a.tif"
    world, prj = write_sidecars(plain, "world")
    assert send(server, located, world, prj).status_code == 200
    assert_problem(send(server, plain, prj), 422, "a.prj needs a world file")
    site.requests.clear()
    canary = f"{site.url}/canary.tif"
    item = f'<Metadata domain="OVERVIEWS"><MDI key="OVERVIEW_FILE">{canary}</MDI></Metadata>'
    for name, text, cause in [
        ("b.tfw", world.read_text(), "matches none"),
        ("a.tfw", "1\n0\n0\n-1\n", "is not a world file"),
        ("a.tfw", "1\n0\n0\n-1\n5\n5\n", "disagrees"),
        ("a.prj", CRS.from_epsg(32632).to_wkt(), "disagrees"),
        ("a.prj", canary, "does not hold"),
        ("a.RPB", "lineOffset = 1;", "does not hold"),
        ("a.tif.aux.xml", f"<PAMDataset>{item}</PAMDataset>", "names another file"),
        ("a.tif.aux.xml", f"<PAMDataset><SRS>{canary}</SRS></PAMDataset>", "is not WKT"),
        ("a.tif.aux.xml", "<PAM", "is not valid"),
    ]:
        (tmp_path / name).write_text(text)
        assert_problem(send(server, located, tmp_path / name), 422, f"{name} {cause}")
    for name in ("a.tif.ovr", "a.tif.msk", "a.vrt"):
        (tmp_path / name).write_text(mosaic(f"/vsicurl/{canary}", root.parent / "canary.tif"))
        paths = [tmp_path / name] if name == "a.vrt" else [located, tmp_path / name]
        assert_problem(send(server, *paths), 415, name)
    assert site.requests == []
    assert server.temporary_files() == []


def test_many_images_keep_their_names_and_sidecars(tmp_path):
    path = write_raster(tmp_path / "a.png", PICTURE, driver="PNG")
    (tmp_path / "form").mkdir()
    parts = UploadParts(tmp_path / "form", max_images=2)
    for name in ("../../b.png", "C:\\scans\\A.PNG"):
        parts.begin("image", name)(memoryview(path.read_bytes()))
    for sidecar in write_sidecars(path, "world"):
        parts.begin("image", sidecar.name)(memoryview(sidecar.read_bytes()))
    sources = [pickle.loads(pickle.dumps(source)) for source in parts.sources(Limits())]
    assert [(s.name, len(s.sidecars)) for s in sources] == [("b.png", 0), ("A.PNG", 2)]
    assert all(source.path.is_relative_to(tmp_path / "form") for source in sources)
    np.testing.assert_array_equal(read_all(sources[1]), PICTURE)


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_is_answered(server, root, name):
    warnings = ask(server, "a.tif", {"gsd": 1}).json()["metadata"]["warnings"]
    response, kind = send(server, root / "a.tif", format=name, gsd=1), FORMATS[name]
    assert response.content and response.headers["content-type"] == kind.media_type
    if not kind.holds_metadata:
        assert json.loads(response.headers["skewbox-warnings"]) == warnings != []
    if name in ("gpkg", "parquet"):
        assert response.headers["content-disposition"] == f'attachment; filename="a.{name}"'
    assert server.temporary_files() == []


def test_users_text_stays_text_in_headers():
    headers = file_headers("application/zip", 'é"\r\n.zip', ["5 m × 3\r\nX: y", "long" * 2000])
    assert all(value.isascii() and value.isprintable() for value in headers.values())
    assert headers["Content-Disposition"] == "attachment; filename*=UTF-8''%C3%A9%22%0D%0A.zip"
    assert json.loads(headers["Skewbox-Warnings"])[0] == "5 m × 3\r\nX: y"


def test_a_small_request_passes_huge_ones(server, root):
    # Searched to the end, each would take minutes.
    body = write_raster(root / "huge.tif", paint(2000, 2000)).read_bytes()
    with ExitStack() as stack:
        for _ in range(2):
            stack.enter_context(server.start_upload(b"", 0, "?url=huge.tif&scale=16"))
        wait_until(lambda: len(server.temporary_files()) == 2)
        assert ask(server, "a.tif").json()["features"]
        assert server.client.get("/healthz").status_code == 200
        assert len(server.temporary_files()) == 2
    wait_until(lambda: not server.temporary_files(), seconds=60)
    assert_problem(server.client.post("/detect", content=body * 2), 413, "MAX_TEMPORARY_BYTES")


def test_a_stalled_upload_loses_its_place(server):
    with server.start_upload(b"II", 1000) as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 408")
    assert server.temporary_files() == []


def test_requests_share_the_quota(tmp_path):
    quota = Quota(100, tmp_path)
    with QuotaShare(quota) as first, QuotaShare(quota) as second:
        first.reserve(70)
        with pytest.raises(NoRoomError):
            second.reserve(40)
        second.reserve(30)
    assert quota.used == 0


def test_the_copy_of_a_png_is_rationed_timed_and_stopped(painted, tmp_path):
    path = write_raster(tmp_path / "a.png", paint(300, 3000), driver="PNG")
    source, copied = (
        Source(path, "a.png", limits=Limits(cached_rows_bytes=250), scratch=tmp_path),
        [],
    )

    class Leaving(AdmittedRequest):
        def reserve(self, size):
            copied.append(size)
            self.abandoned = True

    for kind, quota, seconds, error, cause in [
        (AdmittedRequest, 500_000, 600, TooLargeError, "MAX_TEMPORARY_BYTES"),
        (AdmittedRequest, None, 0, TooLargeError, "/jobs"),
        (Leaving, None, 600, ClientLeftError, None),
    ]:
        turn = kind(AdmissionControl(32, 8), QuotaShare(Quota(quota, tmp_path)), seconds)
        with pytest.raises(error, match=cause), turn.running():
            detect(source, painted, DetectOptions())
        assert list(tmp_path.iterdir()) == [path]
    assert copied == [300 * 256 * 3, -300 * 256 * 3]


def test_only_so_many_large_requests_work_at_once(tmp_path):
    admission, working, most = AdmissionControl(32, 2), set(), []

    def work(index):
        turn = AdmittedRequest(admission, QuotaShare(Quota(None, tmp_path)), 600)
        with turn.running():
            turn.planned(1000)
            working.add(index)
            for _ in range(20):
                most.append(len(working))
                time.sleep(0.002)
            working.remove(index)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(6)))
    assert max(most) <= 2


def test_cut_copies_of_real_rasters_get_no_server_error(server, real_data):
    for path in sorted((real_data / "rasters").iterdir()):
        body = path.read_bytes()
        for length in (8, 300, len(body) // 20, len(body) // 2):
            response = server.client.post("/detect", content=body[:length])
            assert response.status_code in (200, 415, 422), (path.name, length, response.text)


@pytest.mark.slow
def test_schemathesis_finds_no_server_error(server, tmp_path):
    command = [Path(sys.executable).with_name("schemathesis"), "run"]
    command += [f"http://127.0.0.1:{server.port}/openapi.json", "--include-path", "/detect"]
    command += ["--checks", "not_a_server_error", "--seed", "1", "--max-examples", "60"]
    command += ["--phases", "coverage,fuzzing"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert run.returncode == 0, run.stdout
    assert '"status":500' not in (server.data_dir / "log").read_text()
