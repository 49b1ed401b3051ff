"""/jobs on a real server, with the bundled model."""

import csv
import io
import json
import os
import shutil
import subprocess
import zipfile
from concurrent.futures import ThreadPoolExecutor

import geopandas
import pytest

from harness.jobs import busy_scene, finished, located, objects, reaches, results, submit, upload
from harness.processes import SKEWBOX, assert_problem, serving, wait_until
from harness.remote import s3_server

pytestmark = pytest.mark.slow

LOW = {"min_score": 0.05}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("inputs")
    (root / "day").mkdir()
    busy_scene(root / "day" / "a.tif", 1100, 400, **located())
    busy_scene(root / "day" / "b.tif", 380, 380, seed=1, **located(5000))
    busy_scene(root / "plain.tif", 380, 380, seed=2)
    busy_scene(root / "long.tif", 3000, 3000, compress="deflate", **located())
    return root


@pytest.fixture(scope="module")
def s3():
    with s3_server() as (client, environment):
        client.create_bucket(Bucket="scenes")
        yield client, environment


@pytest.fixture(scope="module")
def server(tmp_path_factory, root, s3):
    settings = {"SKEWBOX_INPUT_ROOTS": f"{root},s3://scenes/in", "SKEWBOX_API_KEY": "secret"}
    limits = {"SKEWBOX_MAX_STORED_BYTES": "5000000", "SKEWBOX_MAX_JOB_INPUTS": "20"}
    with serving(tmp_path_factory.mktemp("jobs"), **settings, **limits, **s3[1]) as running:
        running.client.headers["Authorization"] = "Bearer secret"
        yield running


@pytest.fixture
def client(server):
    yield server.client
    for job in server.client.get("/jobs?limit=1000").json()["jobs"]:
        server.client.delete(f"/jobs/{job['id']}")


def test_a_folder_gives_the_boxes_of_detect_and_a_bad_input_fails_alone(server, client, root):
    (root / "notes.tif").write_text("not an image")
    job = submit(client, "day", "notes.tif", "absent.tif", "plain.tif", **LOW)
    shown = finished(client, job)
    assert (shown["status"], shown["progress"]) == ("failed", 100)
    assert [(i["name"], i["status"]) for i in shown["inputs"]] == [
        ("day/a.tif", "successful"),
        ("day/b.tif", "successful"),
        ("notes.tif", "failed"),
        ("absent.tif", "failed"),
        ("plain.tif", "successful"),
    ]
    assert "not a GeoTIFF" in shown["inputs"][2]["error"]
    everything = results(client, job)
    assert len(everything["features"]) == sum(shown["counts"].values())
    for index, name in ((0, "day/a.tif"), (1, "day/b.tif"), (4, "plain.tif")):
        expected = objects(server.detect(root / name, **LOW))
        assert objects(results(client, job, input=index)) == expected != []
        assert shown["inputs"][index]["count"] == len(expected) == len(objects(everything, name))
    assert {geometry for geometry, _ in objects(everything, "plain.tif")} == {None}
    assert any("no location" in warning for warning in shown["warnings"])
    assert not any("overlap" in warning for warning in shown["warnings"])

    assert_problem(client.get(f"{job}/results?input=2"), 409, "not a GeoTIFF")
    for index in (5, -1, 10**30):
        assert_problem(client.get(f"{job}/results?input={index}"), 404, "from 0 to 4")
    page = client.get(job, params={"status": "failed", "limit": 1}).json()
    following = client.get(page["links"][-1]["href"]).json()
    assert [i["index"] for i in page["inputs"] + following["inputs"]] == [2, 3]


def test_results_come_in_every_format_without_the_inputs(client, root):
    copy = shutil.copytree(root / "day", root / "gone")
    job = submit(client, copy, format="csv", **LOW)
    count = sum(finished(client, job)["counts"].values())
    shutil.rmtree(copy)

    def get(name):
        return client.get(f"{job}/results", params={"format": name}).raise_for_status().content

    rows = list(csv.DictReader(io.StringIO(client.get(f"{job}/results").text)))
    assert {row["image"] for row in rows} == {f"{copy}/a.tif", f"{copy}/b.tif"}
    assert len(rows) == len(get("geojsonseq").splitlines()) == count > 0
    assert len(geopandas.read_parquet(io.BytesIO(get("parquet")))) == count
    assert len(geopandas.read_file(io.BytesIO(get("gpkg")))) == count
    archive = zipfile.ZipFile(io.BytesIO(get("dota")))
    assert sum(len(archive.read(f"labelTxt/{n}.txt").splitlines()) for n in "ab") == count


def test_inputs_come_from_an_s3_prefix(server, client, root, s3):
    for key in ("in/x/a.tif", "in/x/a_udm2.tif", "in/xy/a.tif", "out/a.tif"):
        s3[0].upload_file(root / "day" / "a.tif", "scenes", key)
    job = submit(client, "s3://scenes/in/x", "s3://scenes/in/*y/*.tif", **LOW)
    shown = finished(client, job)
    names = [f"s3://scenes/in/{folder}/a.tif" for folder in ("x", "xy")]
    assert [i["name"] for i in shown["inputs"]] == names
    assert shown["skipped"] == [{"name": "s3://scenes/in/x/a_udm2.tif", "reason": "a mask"}]
    assert "2 inputs overlap" in shown["warnings"][0]
    expected = objects(server.detect(root / "day" / "a.tif", **LOW))
    assert objects(results(client, job)) == expected * 2
    assert_problem(client.post("/jobs", json={"inputs": ["s3://scenes/*/a.tif"]}), 403, "ROOTS")


def test_one_key_makes_one_job_and_uploads_count_until_it_is_deleted(server, client, root):
    image, key = root / "day" / "a.tif", {"Idempotency-Key": "../tonight"}
    small = root / "plain.tif"
    with ThreadPoolExecutor(3) as pool:
        responses = list(pool.map(lambda _: upload(client, image, image, headers=key), range(3)))
    (job,) = {response.headers["location"] for response in responses}
    assert [i["name"] for i in finished(client, job)["inputs"]] == ["a.tif", "a.tif (2)"]
    assert_problem(upload(client, small, headers=key), 422, "Idempotency-Key")
    assert len(server.uploads()) == 2
    assert_problem(upload(client, image), 503, "SKEWBOX_MAX_STORED_BYTES")
    assert_problem(upload(client, *[image] * 4), 413, "SKEWBOX_MAX_STORED_BYTES")
    assert client.delete(job).json()["status"] == "dismissed"
    assert server.uploads() == []
    assert upload(client, image, headers=key).headers["location"] != job


def test_a_short_job_passes_a_long_one_which_stops_when_deleted(server, client):
    long = submit(client, *["long.tif"] * 20)
    shown = reaches(client, long, lambda job: job["seconds_left"])
    assert shown["status"] == "running"
    assert_problem(client.get(f"{long}/results"), 409, "has not finished")
    assert finished(client, submit(client, "plain.tif"))["status"] == "successful"
    assert client.delete(long).json()["progress"] < 100
    for response in (client.get(long), client.get(f"{long}/results"), client.delete(long)):
        assert_problem(response, 404, "no job")
    descriptors = f"/proc/{server.process.pid}/fd"
    if os.path.isdir(descriptors):  # noqa: PTH112
        reaches(
            client,
            "/jobs",
            lambda _: not any("long.tif" in os.path.realpath(f) for f in os.scandir(descriptors)),
        )


def test_the_list_is_paged_newest_first(client):
    jobs = [submit(client, "plain.tif") for _ in range(3)]
    first = client.get("/jobs?limit=2").json()
    submit(client, "plain.tif")
    second = client.get(first["links"][0]["href"]).json()
    assert [f"/jobs/{job['id']}" for job in first["jobs"] + second["jobs"]] == jobs[::-1]
    assert second["links"] == []


@pytest.mark.parametrize(
    ("query", "body", "status", "cause"),
    [
        ("", "", 422, "inputs"),
        ("", "[1]", 422, "inputs"),
        ("", "[" * 100_000, 422, "inputs"),
        ("", {"inputs": []}, 422, "at least 1"),
        ("", {"inputs": "day"}, 422, "inputs"),
        ("", {"inputs": [3]}, 422, "string"),
        ("", {"inputs": ["\ud800"]}, 422, "inputs"),
        ("", {"inputs": ["day"], "min_score": 1}, 422, "min_score is not a known"),
        ("", {"inputs": ["day"], "aoi": {"type": "Point"}}, 422, "aoi"),
        ("", {"inputs": ["day", "../x.tif"]}, 403, "SKEWBOX_INPUT_ROOTS"),
        ("", {"inputs": ["../*/*.tif"]}, 403, "SKEWBOX_INPUT_ROOTS"),
        ("", {"inputs": ["a\0b"]}, 403, "SKEWBOX_INPUT_ROOTS"),
        ("", {"inputs": ["*/../../*"]}, 403, "SKEWBOX_INPUT_ROOTS"),
        ("", {"inputs": ["*.png"]}, 404, "holds no images"),
        ("", {"inputs": ["x" * 5000]}, 404, "does not exist"),
        ("", {"inputs": ["plain.tif"] * 21}, 413, "SKEWBOX_MAX_JOB_INPUTS"),
        ("?classes=boat", {"inputs": ["day"]}, 422, "boat"),
        ("?model=other", {"inputs": ["day"]}, 404, "not served"),
        ("?mosaics=true", {"inputs": ["day"]}, 422, "mosaics"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_request_is_refused_and_leaves_nothing(server, client, query, body, status, cause):
    content = body if isinstance(body, str) else json.dumps(body)
    assert_problem(client.post(f"/jobs{query}", content=content), status, cause)
    assert client.get("/jobs").json()["jobs"] == []
    wait_until(lambda: not server.temporary_files())


def test_jobs_are_behind_the_key_and_in_the_openapi_document(client):
    job = submit(client, "plain.tif")
    for method, path in [("POST", "/jobs"), ("GET", "/jobs"), ("GET", job), ("DELETE", job)]:
        assert client.request(method, path, headers={"Authorization": ""}).status_code == 401
    assert_problem(client.delete("/jobs/%2e%2e"), 404, "no job")
    schemas = client.get("/openapi.json").json()["components"]["schemas"]
    assert set(client.get(job).json()) == set(schemas["Job"]["properties"])


@pytest.mark.slow
def test_schemathesis_finds_no_server_error(server, client, tmp_path):
    command = [SKEWBOX.with_name("schemathesis"), "run", f"{client.base_url}/openapi.json"]
    command += ["--include-path-regex", "^/jobs", "--header", "Authorization: Bearer secret"]
    command += ["--checks", "not_a_server_error", "--seed", "1", "--max-examples", "20"]
    run = subprocess.run([*command, "--phases", "fuzzing"], cwd=tmp_path, capture_output=True)
    assert run.returncode == 0, run.stdout.decode()
    assert "Traceback" not in (server.data_dir / "log").read_text()
