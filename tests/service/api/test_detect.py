"""A real server on loopback."""

import json
import shutil
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import pytest
import rasterio

from harness.geometry import random_boxes
from harness.ground import PLACES
from harness.painted import paint, write_raster
from harness.processes import assert_problem, serving, skewbox, wait_until
from skewbox.model.host import cpu_features
from skewbox.model.store.card import BUNDLED_MODEL, read_card, write_card

KEY = {"Authorization": "Bearer open-sesame"}


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    pixels = paint(1300, 700, random_boxes(0, 60, 700, (8, 50)))
    crs, transform = PLACES["utm"]
    return write_raster(
        tmp_path_factory.mktemp("api") / "a.tif", pixels, crs=crs, transform=transform
    )


@pytest.fixture(scope="module")
def strict(tmp_path_factory):
    """A server with a key, two models and low limits."""
    folder = tmp_path_factory.mktemp("strict")
    second = shutil.copytree(BUNDLED_MODEL, folder / "second")
    write_card(read_card(second).model_copy(update={"name": "second"}), second)
    settings = {
        "SKEWBOX_API_KEY": "open-sesame",
        "SKEWBOX_MODEL": f"{BUNDLED_MODEL},{second}",
        "SKEWBOX_MAX_UPLOAD_BYTES": "3000000",
        "SKEWBOX_MAX_PIXELS": "1000000",
        "SKEWBOX_MAX_REQUESTS": "1",
    }
    with serving(folder, **settings) as server:
        server.client.headers.update(KEY)
        yield server


def test_health_and_description(server):
    assert server.client.get("/healthz").status_code == 200
    (model,) = server.client.get("/models").json()["models"]
    assert (model["name"], model["backend"]) == ("nano", "onnxruntime")
    assert model["precision"] == ("int8" if ("avx2" in cpu_features()) else "fp32")
    parameters = server.client.get("/openapi.json").json()["paths"]["/detect"]["post"]["parameters"]
    assert {"min_score", "classes", "crs"} <= {parameter["name"] for parameter in parameters}
    assert_problem(server.client.get("/detect"), 405, "Not Allowed")


def test_a_form_a_body_and_the_command_give_identical_boxes(server, scene):
    form = server.post(scene, min_score=0.05)
    assert form.headers["content-type"] == "application/geo+json"
    features = form.json()["features"]
    assert [feature["id"] for feature in features] == list(range(len(features))) != []
    assert " ".join(features[0]["properties"]) == (
        "class score x_px y_px length_px width_px angle_deg length_m width_m azimuth_deg"
    )
    # This is the type that curl gives to --data-binary.
    headers = {"Content-Type": "application/x-www-form-urlencoded"}
    body = server.client.post("/detect?min_score=0.05", content=scene.read_bytes(), headers=headers)
    assert body.json()["features"] == features
    assert json.loads(skewbox("detect", scene, "--min-score", 0.05).stdout)["features"] == features
    assert server.uploads() == []


def test_concurrent_requests_get_their_own_answers(server, tmp_path):
    paths = [
        write_raster(tmp_path / f"{i}.tif", paint(250, 250, random_boxes(i, 20, 250), seed=i))
        for i in range(12)
    ]

    def features(path):
        return server.detect(path, min_score=0.05)["features"]

    with ThreadPoolExecutor(12) as pool:
        assert list(pool.map(features, paths)) == list(map(features, paths))


@pytest.mark.parametrize(
    ("query", "cause"),
    [
        ("min_score=high", "min_score"),
        ("min_score=1.5", "min_score"),
        ("min_score=nan", "min_score"),
        ("minscore=0.5", "minscore is not a known parameter"),
        ("classes=ship,boat", "no class 'boat'"),
        ("bands=1,2", "one band number, or three"),
        ("bands=0", "bands"),
        ("bands=7", "no band 7"),
        ("rescale=9,1", "low below high"),
        ("gsd=-1", "gsd"),
        ("scale=0", "scale"),
        ("crs=mars", "EPSG code"),
        ("crs=EPSG:1", "EPSG:1 is not a known"),
        ("crs=EPSG:4978", "EPSG:4978 is not a known"),
        ("format=docx", "format"),
    ],
)
def test_a_bad_parameter_is_named(server, scene, query, cause):
    assert_problem(server.client.post(f"/detect?{query}", content=scene.read_bytes()), 422, cause)


def test_an_unreadable_upload_is_named(server, scene):
    def post(**request):
        return server.client.post("/detect", **request)

    image = scene.read_bytes()
    assert_problem(post(), 422, "no image")
    assert_problem(post(files={"image": b""}), 422, "no image")
    assert_problem(post(content=b"x,y\n1,2\n"), 415, "not a GeoTIFF")
    assert_problem(post(content=image[:100_000]), 422, "cut short")
    assert_problem(post(files={"file": image}), 422, "'file' is not a known form field")
    assert_problem(post(files=[("image", image), ("image", image)]), 422, "more than one image")
    for media_type in ("multipart/form-data", "multipart/form-data; boundary=x"):
        assert_problem(post(content=image, headers={"Content-Type": media_type}), 422, "malformed")
    assert server.uploads() == []


def test_without_a_key_other_sites_are_refused(server):
    assert_problem(server.client.post("/detect", headers={"Host": "shop.example"}), 403, "Host")
    assert_problem(
        server.client.post("/detect", headers={"Origin": "https://shop.example"}), 403, "sites"
    )
    same_site = {"Origin": f"http://127.0.0.1:{server.port}"}
    assert server.client.get("/models", headers=same_site).status_code == 200


def test_a_client_that_leaves_stops_its_work(server, tmp_path):
    # Searched to the end, this would take minutes.
    path = write_raster(tmp_path / "a.tif", paint(3000, 3000, [(50, 50, 30, 9, 0)]))
    with server.start_upload(path.read_bytes(), path.stat().st_size, "?scale=16"):
        wait_until(lambda: [p.stat().st_size for p in server.uploads()] == [path.stat().st_size])
        assert server.client.get("/healthz").status_code == 200
    wait_until(lambda: not server.uploads(), seconds=30)


def test_a_key_guards_everything_but_health(strict):
    for key in ("", "Bearer wrong", "Basic open-sesame", "Bearer sésame".encode()):
        assert_problem(strict.client.post("/detect", headers={"Authorization": key}), 401, "Bearer")
        assert strict.client.get("/models", headers={"Authorization": key}).status_code == 401
        assert strict.client.get("/readyz", headers={"Authorization": key}).status_code == 200


def test_one_of_several_models_is_chosen_by_name(strict, scene):
    assert strict.detect(scene)["metadata"]["model"] == "nano"
    assert strict.detect(scene, model="second")["metadata"]["model"] == "second"
    assert_problem(strict.post(scene, model="third"), 404, "nano, second")


def test_limits(strict, scene, tmp_path):
    for body in (bytes(4_000_000), iter([bytes(2_000_000)] * 2)):
        assert_problem(strict.client.post("/detect", content=body), 413, "SKEWBOX_MAX_UPLOAD_BYTES")
    profile = {"count": 1, "dtype": "uint8", "tiled": True, "sparse_ok": True}
    rasterio.open(tmp_path / "vast.tif", "w", width=50_000, height=50_000, **profile).close()
    assert_problem(strict.post(tmp_path / "vast.tif"), 413, "SKEWBOX_MAX_PIXELS")
    assert_problem(strict.post(scene, scale=2), 413, "2600×1400")

    with strict.start_upload(b"II", 1000):
        wait_until(strict.uploads)
        refused = strict.post(scene)
        assert strict.client.post("/jobs", json={"inputs": ["a.tif"]}).status_code == 429
    assert_problem(refused, 429, "SKEWBOX_MAX_REQUESTS")
    assert "retry-after" in refused.headers
    wait_until(lambda: not strict.uploads())
    assert strict.post(scene).status_code == 200


def test_uploads_left_by_a_crash_are_removed_at_the_next_start(tmp_path):
    with serving(tmp_path) as crashing, crashing.start_upload(b"II", 1000):
        wait_until(crashing.uploads)
        with serving(tmp_path):
            assert crashing.uploads()
        crashing.process.kill()
    assert crashing.uploads()
    with serving(tmp_path) as restarted:
        assert not restarted.uploads()
    assert not [path for path in (tmp_path / "uploads").iterdir() if path.is_dir()]


LOSING_ITS_DEVICE = """#!{python}
from skewbox.export.runtimes.onnx import OnnxCpuRuntime
from skewbox.model.errors import DeviceLostError
from skewbox.service.cli import main
sound = OnnxCpuRuntime.detect
def detect(self, tiles):
    # The model is warmed on its largest tile.
    if tiles.shape[1] < max(self.card.tile_sides):
        raise DeviceLostError("the GPU failed")
    return sound(self, tiles)
OnnxCpuRuntime.detect = detect
main()
"""


def test_the_server_exits_when_its_device_is_lost(scene, tmp_path):
    command = tmp_path / "command"
    command.write_text(LOSING_ITS_DEVICE.format(python=sys.executable))
    command.chmod(0o700)
    with serving(tmp_path, command=command) as server:
        with suppress(httpx.TransportError):
            assert server.post(scene).status_code == 503
        assert server.process.wait(30) == 70
    assert "the GPU failed" in (tmp_path / "log").read_text()


@pytest.mark.parametrize("sent", [b"", b"GET /healthz HTTP/1.1\r\nHost: "])
def test_a_request_whose_headers_never_end_is_dropped(tmp_path, sent):
    with serving(tmp_path, SKEWBOX_MAX_STALL_SECONDS="0.5") as server:
        address = server.client.base_url
        with socket.create_connection((address.host, address.port), 20) as connection:
            connection.sendall(sent)
            assert connection.recv(1) == b""
