"""The page in real Chromium, and the calls behind it, on a real server with a key."""

import csv
import io
import json
import os
import re
import time
from concurrent.futures import ThreadPoolExecutor

import geopandas
import numpy as np
import pytest
import shapely
from PIL import Image
from playwright.sync_api import expect
from pyproj import CRS

from harness.browser import CHROMIUM, chromium, replace_boxes
from harness.jobs import busy_scene, finished, located, results, submit, upload
from harness.painted import paint, write_raster
from harness.processes import assert_problem, serving, wait_until
from skewbox.service.writers import FORMATS

pytestmark = pytest.mark.slow

KEY = "open-sesame"
HOSTILE = "<img src=x onerror=alert(1)>"
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("inputs")


@pytest.fixture(scope="module")
def server(tmp_path_factory, root):
    settings = {"SKEWBOX_INPUT_ROOTS": str(root), "SKEWBOX_API_KEY": KEY}
    with serving(tmp_path_factory.mktemp("page"), **settings) as running:
        running.client.headers["Authorization"] = f"Bearer {KEY}"
        yield running


@pytest.fixture
def client(server):
    yield server.client
    for job in server.client.get("/jobs").json()["jobs"]:
        server.client.delete(f"/jobs/{job['id']}")


@pytest.fixture(scope="module")
def browser():
    if not CHROMIUM:
        pytest.skip("needs chromium on PATH")
    with chromium() as running:
        yield running


@pytest.fixture
def page(browser, client):
    """Any script error, alert, breach of the policy or request that leaves fails the test."""
    origin, urls, faults = f"{client.base_url}/", [], []
    with browser.new_context(base_url=origin, viewport={"width": 1000, "height": 700}) as context:
        page = context.new_page()
        page.set_default_timeout(60_000)
        context.on("request", lambda request: urls.append(request.url))
        page.on("pageerror", faults.append)
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        page.on("console", lambda line: "Content Security" in line.text and faults.append(line))
        yield page
    assert not faults
    assert urls
    assert all(url.startswith((origin, f"blob:{origin}")) and KEY not in url for url in urls)


def visit(page, address="", key=KEY):
    page.goto(f"/{address}")
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")


def searched(client, path, **parameters):
    job = submit(client, path, **parameters)
    assert finished(client, job)["status"] == "successful"
    return job


def prepare(client, job):
    wait_until(lambda: client.get(f"{job}/inputs/0/picture").raise_for_status().json()["ready"])


def test_from_a_drop_to_a_download_and_a_deletion(page, client, tmp_path):
    image = tmp_path / f"{HOSTILE}.png"
    write_raster(image, paint(380, 380, [(190, 190, 60, 20, 0.5)]), driver="PNG")
    image.with_suffix(".pgw").write_text("0.5\n0\n0\n-0.5\n500000\n5700000\n")
    image.with_suffix(".prj").write_text(CRS(32631).to_wkt("WKT1_ESRI"))
    visit(page, key="wrong")
    expect(page.get_by_text("That key was not accepted.")).to_be_visible()
    page.get_by_label("API key").fill(KEY)
    page.keyboard.press("Enter")
    files = [(path.name, list(path.read_bytes())) for path in tmp_path.iterdir()]
    drop = """files => {
        const dataTransfer = new DataTransfer();
        for (const [name, bytes] of JSON.parse(files))
            dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
        dispatchEvent(new DragEvent("drop", { dataTransfer }));
    }"""
    page.evaluate(drop, json.dumps(files))

    expect(page.locator(".leaflet-tile-loaded")).to_be_visible()
    expect(page.get_by_role("heading", level=1)).to_have_text(image.name)
    expect(page.locator("#facts")).to_have_text("380 × 380 pixels · 0.5 m a pixel")
    default = client.get("/models").json()["models"][0]["min_score"]
    expect(page.get_by_label("Lowest score")).to_have_value(str(default))
    formats = page.locator("#download option").evaluate_all(
        "options => Object.fromEntries(options.map(o => [o.value, o.dataset.suffix]))"
    )
    assert formats == {name: known.job_suffix for name, known in FORMATS.items()}
    page.get_by_label("Format").select_option("gpkg")
    with page.expect_download() as saved:
        page.get_by_role("button", name="Download").click()
    saved.value.save_as(tmp_path / "saved.gpkg")
    count = len(geopandas.read_file(tmp_path / "saved.gpkg"))
    expect(page.locator("#total")).to_have_text(re.compile(f"^({count} object|Nothing found)"))

    page.get_by_role("link", name="All searches").click()
    expect(page.locator("#jobs li")).to_contain_text(f"{image.name}{count} object")
    for choice, left in (("Keep it", 1), ("Delete it", 0)):
        page.get_by_role("button", name=f"Delete {image.name}").click()
        page.get_by_role("button", name=choice).click()
        expect(page.locator("#jobs li")).to_have_count(left)
        assert len(client.get("/jobs").json()["jobs"]) == left


def test_counts_downloads_and_a_reload_follow_the_controls(page, server, client, root):
    job = searched(client, busy_scene(root / "many.tif", 700, 400, **located()), min_score=0.05)
    found = replace_boxes(server, job, 2000, ("ship", HOSTILE)).detections
    default = client.get("/models").json()["models"][0]["min_score"]
    visit(page)
    page.get_by_text(f"{np.sum(found.scores >= default):,} objects").click()
    page.get_by_label("Lowest score").fill("0.8")
    page.get_by_label(HOSTILE).uncheck()
    page.get_by_role("button", name="Zoom in").click()
    page.wait_for_url(re.compile("(?=.*at=)(?=.*hide=)"))
    before = page.locator("canvas.leaflet-image-layer").bounding_box()
    page.reload()

    ships, others = np.bincount(found.labels[found.scores >= 0.8])
    expect(page.locator("#total")).to_have_text(f"{ships} objects")
    expect(page.locator("#classes li", has_text=HOSTILE)).to_have_text(f"{HOSTILE}{others}")
    expect(page.locator(".leaflet-tile-loaded").first).to_be_visible()
    assert page.locator("canvas.leaflet-image-layer").bounding_box() == pytest.approx(before, abs=2)
    assert page.locator(".leaflet-tile").first.bounding_box()["width"] > 512 * 1.5
    page.get_by_label("Format").select_option("csv")
    with page.expect_download() as saved:
        page.get_by_role("button", name="Download").click()
    assert saved.value.suggested_filename == "many-objects.csv"
    rows = list(csv.DictReader(io.StringIO(saved.value.path().read_text())))
    assert (len(rows), {row["class"] for row in rows}) == (ships, {"ship"})
    # Leaving in the middle of a zoom must raise no error.
    page.get_by_role("button", name="Zoom out").click()
    page.get_by_role("link", name="All searches").click()
    page.wait_for_timeout(400)


def test_a_box_is_drawn_and_clicked_where_it_lies(page, server, client, root):
    job = searched(client, busy_scene(root / "one.tif", 500, 400, **located()), min_score=0.05)
    x, y, length, _, angle = replace_boxes(server, job, 1, ("ship",)).detections.boxes[0]
    (feature,) = results(client, job)["features"]
    visit(page, f"#job={job.removeprefix('/jobs/')}&score=0&at=250_200_0")
    expect(page.locator(".leaflet-tile-loaded")).to_be_visible()
    corner = page.locator(".leaflet-tile").bounding_box()
    x, y = x + corner["x"], y + corner["y"]
    end_x, end_y = round(x + length / 2 * np.cos(angle)), round(y + length / 2 * np.sin(angle))
    near = {"x": end_x - 2, "y": end_y - 2, "width": 5, "height": 5}
    with_box = np.asarray(Image.open(io.BytesIO(page.screenshot(clip=near))))
    assert with_box[..., 0].max() > 150

    page.mouse.click(x, y)
    shown, centre = feature["properties"], shapely.geometry.shape(feature["geometry"]).centroid
    expect(page.locator("#details dd")).to_have_text(
        [
            "ship",
            f"{shown['score']:.2f}",
            f"{shown['length_m']:.1f} × {shown['width_m']:.1f} m",
            f"{shown['azimuth_deg']:.0f}° from north",
            f"{centre.y:.5f}° N, {centre.x:.5f}° E",
        ]
    )
    page.get_by_label("ship").uncheck()
    expect(page.locator("#details dd")).to_have_count(0)


def test_errors_read_plainly_and_bands_are_asked_for(page, client, tmp_path):
    (tmp_path / "notes.tif").write_text("not an image")
    (tmp_path / "lone.pgw").write_text("1\n0\n0\n-1\n0\n0\n")
    write_raster(tmp_path / "five.tif", np.tile(paint(200, 200), 2)[..., :5].astype(np.uint16))
    visit(page, "#job=gone")
    expect(page.get_by_role("alert")).to_contain_text("This search does not exist")
    page.set_input_files("#files", tmp_path / "lone.pgw")
    expect(page.get_by_role("alert")).to_contain_text("lone.pgw matches none of the images")

    page.set_input_files("#files", [tmp_path / "notes.tif", tmp_path / "five.tif"])
    expect(page.get_by_role("alert")).to_contain_text("notes.tif is not a GeoTIFF")
    page.get_by_label("Image 1 of 2").select_option("1")
    page.get_by_label("Which bands").select_option("3,2,1")
    page.get_by_role("button", name="Search again").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("five.tif")
    expect(page.locator(".leaflet-tile-loaded")).to_be_visible()
    (job,) = client.get("/jobs").json()["jobs"]
    assert results(client, f"/jobs/{job['id']}", input=1)["metadata"]["bands"] == [3, 2, 1]


def test_boxes_are_shown_on_a_phone_without_a_picture_that_has_gone(page, server, client, root):
    job = searched(client, path := busy_scene(root / "gone.tif", 300, 300), min_score=0.05)
    replace_boxes(server, job, 30)
    path.unlink()
    page.set_viewport_size({"width": 360, "height": 700})
    visit(page, f"#job={job.removeprefix('/jobs/')}&score=0")
    expect(page.locator("#picture-note")).to_contain_text("no longer where it was searched")
    expect(page.locator("#total")).to_have_text("30 objects")
    page.get_by_role("button", name="Next object").press("Enter")
    expect(page.locator("#details")).to_contain_text("pixels")
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_docs_work_offline(page):
    page.goto("/docs")
    page.get_by_text("/healthz").click()
    page.get_by_role("button", name="Try it out").click()
    page.get_by_role("button", name="Execute").click()
    expect(page.locator(".live-responses-table")).to_contain_text('"alive"')


def test_tiles_are_behind_the_key_by_the_jobs_bands_and_go_with_it(server, client, tmp_path):
    pixels = np.full((300, 2100, 3), (4000, 2000, 1000), np.uint16)
    path = write_raster(tmp_path / "deep.tif", pixels, tiled=True)
    job = upload(client, path, bands="3,2,1", rescale="0,4000").headers["location"]
    finished(client, job)
    tiles = f"{job}/inputs/0/tiles"
    for path in ("overview", "inputs/0/boxes", "inputs/0/picture", "inputs/0/tiles/0/0/0"):
        assert_problem(client.get(f"{job}/{path}", headers={"Authorization": ""}), 401, "key")
    assert_problem(client.get(f"{tiles}/3/0/0"), 409, "not ready")
    prepare(client, job)
    with ThreadPoolExecutor(4) as pool:
        for response in pool.map(client.get, [f"{tiles}/{level}/0/0" for level in range(4)]):
            assert response.headers["cache-control"].startswith("private")
            colour = Image.open(io.BytesIO(response.content)).getpixel((9, 9))
            assert colour == pytest.approx((64, 128, 255), abs=3)
    for place in ("4/0/0", "-1/0/0", "0/5/0", "0/0/-1", f"{10**30}/0/0"):
        assert_problem(client.get(f"{tiles}/{place}"), 404, "no such tile")
    assert_problem(client.get(f"{job}/inputs/1/picture"), 404, "numbered from 0 to 0")
    client.delete(job)
    assert_problem(client.get(f"{tiles}/0/0/0"), 404, "no such job")
    assert not list(server.data_dir.rglob("*.jpg"))


@pytest.mark.parametrize("seen_before", [False, True])
def test_a_file_replaced_by_an_older_one_is_not_shown(client, root, seen_before):
    older = busy_scene(root / "older.tif", 300, 300, seed=1)
    os.utime(older, (1e9, 1e9))
    job = searched(client, path := busy_scene(root / "replaced.tif", 300, 300))
    if seen_before:
        assert client.get(f"{job}/inputs/0/tiles/0/0/0").is_success
    # A file's clock ticks only every few milliseconds.
    time.sleep(0.05)
    older.replace(path)
    assert_problem(client.get(f"{job}/inputs/0/picture"), 422, "has changed since it was searched")
    assert_problem(client.get(f"{job}/inputs/0/tiles/0/0/0"), 422, "changed")


def test_results_are_narrowed_with_their_counts(server, client, root):
    job = searched(client, busy_scene(root / "sifted.tif", 300, 300), min_score=0.05)
    replace_boxes(server, job, 100)
    every = [feature["properties"] for feature in results(client, job)["features"]]
    expected = [found for found in every if found["score"] >= 0.5 and found["class"] == "plane"]
    for one in ({}, {"input": 0}):
        narrowed = results(client, job, min_score=0.5, classes="plane", **one)
        assert [feature["properties"] for feature in narrowed["features"]] == expected
        assert narrowed["metadata"]["counts"] == {"plane": len(expected)}
        assert results(client, job, min_score=1, **one)["features"] == []
        refused = client.get(f"{job}/results", params={"classes": "boat", **one})
        assert_problem(refused, 422, "no class 'boat'")


def test_static_files_need_no_key_and_stay_in_their_folder(client):
    response = client.get("/", headers={"Authorization": ""})
    assert "default-src 'none'" in response.raise_for_status().headers["content-security-policy"]
    for name in ("..%2Froutes.py", "%00", "vendor", "absent.js"):
        assert client.get(f"/static/{name}").status_code == 404
