"""Metrics, logs, the OpenAPI document and shutdown, of real servers."""

import json
import logging
import re
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPResponse

import jsonschema_rs
import pytest
from prometheus_client.parser import text_string_to_metric_families
from rasterio import Affine

from harness.jobs import busy_scene, finished, located, objects, reaches, submit, upload
from harness.processes import assert_problem, serving, skewbox, wait_until
from harness.remote import http_site
from skewbox.service.core.logs import TextFormatter, logging_about
from skewbox.service.core.stopwatch import Stopwatch
from skewbox.service.writers import FORMATS
from support.paths import ROOT

pytestmark = pytest.mark.slow

KEY, SIGNATURE = "canary-key-7f3a", "canary-signature-91bc"
# With gsd=13 it has a fault that tells every secret, in a request, a warning and a thread.
FAULTY = f"""#!{sys.executable}
import os, threading, warnings
from skewbox.service.cli import main
from skewbox.service.inference import pipeline
sound = pipeline.open_plan
def fail(text):
    raise ValueError(text)
def open_plan(source, card, options):
    if options.gsd != 13:
        return sound(source, card, options)
    text = f"cannot read {{source.path}}\\nwith {{os.environ['SKEWBOX_API_KEY']}}"
    warnings.warn(text)
    thread = threading.Thread(target=fail, args=[text])
    thread.start()
    thread.join()
    fail(text)
pipeline.open_plan = open_plan
main()
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    busy_scene(folder / "chip.tif", 340, 340, **located())
    busy_scene(folder / "plain.tif", 340, 340)
    (folder / "notes.tif").write_text("not an image")
    with http_site(folder) as running:
        yield running


@pytest.fixture(scope="module")
def watched(tmp_path_factory, site):
    folder = tmp_path_factory.mktemp("watched")
    (command := folder / "command").write_text(FAULTY)
    command.chmod(0o700)
    with serving(
        folder, command=command, SKEWBOX_API_KEY=KEY, SKEWBOX_INPUT_ROOTS=site.url
    ) as server:
        server.client.headers["Authorization"] = f"Bearer {KEY}"
        yield server


def readings(server):
    families = text_string_to_metric_families(server.client.get("/metrics").raise_for_status().text)
    return {
        (sample.name, *(sample.labels[name] for name in sorted(sample.labels))): sample.value
        for family in families
        for sample in family.samples
    }


def lines_about(server, response):
    """A request is counted and logged only after its answer has gone."""
    wanted = response.headers["x-request-id"]

    def found():
        return [line for line in server.log() if line.get("request_id") == wanted]

    wait_until(lambda: any("status" in line for line in found()))
    return found()


def test_metrics_count_what_the_answers_say(watched, site):
    before = readings(watched)
    response = watched.post(site.folder / "chip.tif")
    (line,) = lines_about(watched, response)
    job = upload(watched.client, site.folder / "chip.tif", site.folder / "plain.tif")
    finished(watched.client, job.headers["location"])
    after = readings(watched)
    rise = {name: value - before.get(name, 0) for name, value in after.items()}

    metadata = response.json()["metadata"]
    assert rise["skewbox_requests_total", "POST", "/detect", "200"] == 1
    assert rise["skewbox_tiles_total", "nano", "requests"] == metadata["tiles"] == 1
    assert rise["skewbox_tiles_total", "nano", "jobs"] == 2
    assert rise["skewbox_batch_places_total", "nano", "jobs"] >= 2
    assert rise["skewbox_jobs", "successful"] == 1
    assert line["stages"].keys() == {"upload", "queue", "open", "search", "merge", "write"}
    for stage, seconds in line["stages"].items():
        assert rise["skewbox_stage_seconds_count", "/detect", stage] == 1
        assert rise["skewbox_stage_seconds_sum", "/detect", stage] == pytest.approx(
            seconds, abs=1e-4
        )
    (info,) = (name for name in after if name[0] == "skewbox_model_info")
    assert info[1:4] == (metadata["backend"], "nano", metadata["precision"])
    assert lines_about(watched, job)[0]["job"] == job.json()["id"]
    ending = {"job": job.json()["id"], "message": "The job has finished: successful"}
    wait_until(lambda: any(line.items() > ending.items() for line in watched.log()))


def test_a_stage_inside_another_is_counted_once(monkeypatch):
    monkeypatch.setattr(time, "perf_counter", iter([0, 1, 3, 7, 15, 31]).__next__)
    watch = Stopwatch()
    with watch.stage("open"), watch.stage("search"), watch.stage("queue"):
        pass
    monkeypatch.undo()
    assert watch.seconds == {"queue": 4, "search": 10, "open": 17}


def test_clients_cannot_add_series(watched):
    def invent(word):
        for method, path in [(word, "/detect"), ("GET", f"/{word}"), ("GET", f"/jobs/{word}")]:
            lines_about(watched, watched.client.request(method, path))
        lines_about(watched, watched.client.post("/detect", params={"model": word}))
        return readings(watched).keys()

    readings(watched)
    assert invent("PURGE") == invent("SEARCH")


def test_metrics_need_the_key(watched):
    assert_problem(watched.client.get("/metrics", headers={"Authorization": ""}), 401, "Bearer")


@pytest.mark.skipif(sys.platform != "linux", reason="the process's own metrics need /proc")
def test_the_dashboard_and_the_manual_name_only_metrics_that_exist(watched):
    names = {name for name, *_ in readings(watched)}
    dashboard = json.loads((ROOT / "docker/monitoring/grafana/dashboards/skewbox.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    pattern = re.compile(r"(?:skewbox|process)_\w+")
    assert {"skewbox_tiles_total"} < set(pattern.findall(" ".join(queries))) <= names
    families = {re.sub("_(bucket|count|sum)$", "", name) for name in names}
    documented = set(pattern.findall((ROOT / "docs/operations.md").read_text()))
    assert {name for name in families if name.startswith("skewbox")} <= documented <= families


@pytest.mark.parametrize(
    ("given", "kept"), [("trace-1.a:b", True), ("", False), ('a"b c', False), ("a" * 129, False)]
)
def test_a_request_id_is_in_the_header_the_problem_and_the_log(watched, given, kept):
    response = watched.client.post("/detect?score=1", headers={"X-Request-ID": given})
    assert (response.headers["x-request-id"] == given) == kept
    assert response.json()["request_id"] == response.headers["x-request-id"] != ""
    (line,) = lines_about(watched, response)
    assert (line["status"], line["detail"]) == (422, response.json()["detail"])


def test_the_log_is_json_and_holds_no_secret_even_in_tracebacks(watched, site):
    def ask(name, **parameters):
        url = f"{site.url}/{name}?expires=1&signature={SIGNATURE}"
        return watched.client.post("/detect", params={"url": url, **parameters})

    statuses = [ask(name).status_code for name in ("chip.tif", "gone.tif", "notes.tif")]
    assert statuses == [200, 404, 415]
    assert ask("chip.tif", model=KEY).status_code == 404
    assert watched.client.get(f"/{KEY}", headers={"X-Request-ID": KEY}).status_code == 404
    signed = [f"{site.url}/{name}?signature={SIGNATURE}" for name in ("chip.tif", "gone.tif")]
    finished(watched.client, submit(watched.client, *signed))
    failed = ask("chip.tif", gsd=13)
    assert_problem(failed, 500, "its log has the cause")

    warning, fault, summary = lines_about(watched, failed)
    assert f"cannot read {site.url}/chip.tif?***\nwith ***" in fault["traceback"]
    assert (warning["logger"], summary["level"]) == ("py.warnings", "error")
    assert "A thread failed" in {line["message"] for line in watched.log()}
    assert "uvicorn.error" in {line["logger"] for line in watched.log()}
    assert SIGNATURE in site.requests[-1]
    assert "canary" not in (watched.data_dir / "log").read_text()


def test_text_for_a_terminal_is_one_line_without_secrets():
    message = f"{KEY} \x1b[2J\nforged https://me:{SIGNATURE}@host/a.tif?sig={SIGNATURE} end"
    record = logging.LogRecord("skewbox", logging.INFO, "", 0, message, (), None)
    with logging_about(job="17"):
        line = TextFormatter([KEY]).format(record)
    assert line.endswith("INFO    ***  [2J forged https://***@host/a.tif?*** end job=17")


def test_real_answers_and_the_examples_fit_the_openapi_document(watched, site, tmp_path):
    client = watched.client
    document = client.get("/openapi.json").json()

    def validate(schema, body):
        jsonschema_rs.validate(schema | {"components": document["components"]}, body)

    def check(response, route):
        described = document["paths"][route][response.request.method.lower()]["responses"]
        status, media_type = str(response.status_code), response.headers["content-type"]
        schema = (described.get(status) or described[f"{status[0]}XX"])["content"][media_type]
        if media_type.endswith("json"):
            validate(schema["schema"], response.json())
            return response.json()
        return None

    def fields(name):
        return document["components"]["schemas"][name]["properties"].keys()

    chip, plain = site.folder / "chip.tif", site.folder / "plain.tif"
    answer = check(watched.post(chip, min_score=0.05, crs="EPSG:32631"), "/detect")
    assert (answer.keys(), answer["metadata"].keys()) == (fields("Detections"), fields("Metadata"))
    assert answer["features"][0]["properties"].keys() == fields("Properties")
    assert check(watched.post(plain, min_score=0.05), "/detect")["features"]
    centre = answer["features"][0]["properties"]["x_px"]
    on_the_line = Affine(4.5e-6, 0, 180 - centre * 4.5e-6, 0, -4.5e-6, 0)
    split = busy_scene(tmp_path / "a.tif", 340, 340, crs="EPSG:4326", transform=on_the_line)
    assert "MultiPolygon" in str(check(watched.post(split, min_score=0.05), "/detect"))
    check(watched.post(site.folder / "notes.tif"), "/detect")
    assert check(client.get("/models"), "/models")["models"][0].keys() <= fields("ServedModel")

    posted = upload(client, chip, plain, site.folder / "notes.tif", min_score=0.05)
    job = f"/jobs/{check(posted, '/jobs')['id']}"
    finished(client, job)
    check(client.get(job), "/jobs/{id}")
    check(client.get("/jobs"), "/jobs")
    check(client.get(f"{job}/results?input=0"), "/jobs/{id}/results")
    results = check(client.get(f"{job}/results"), "/jobs/{id}/results")
    assert results["metadata"].keys() == fields("JobMetadata")
    for name in FORMATS:
        check(watched.post(chip, format=name).raise_for_status(), "/detect")
        check(client.get(f"{job}/results?format={name}").raise_for_status(), "/jobs/{id}/results")
    check(client.delete(job), "/jobs/{id}")

    for name in re.findall(r"#/components/schemas/([^\"]+)", json.dumps(document)):
        assert name in document["components"]["schemas"]
    examples = [
        content
        for methods in document["paths"].values()
        for operation in methods.values()
        for response in operation["responses"].values()
        for content in response.get("content", {}).values()
        if "example" in content
    ]
    assert len({content["schema"]["$ref"] for content in examples}) == 5
    for content in examples:
        validate(content["schema"], content["example"])
    assert document["components"]["securitySchemes"]["key"]["scheme"] == "bearer"
    assert document["paths"]["/detect"]["post"]["security"] == [{"key": []}]
    assert "security" not in document["paths"]["/readyz"]["get"]


def test_a_busy_port_is_named_in_the_last_line(watched, tmp_path):
    result = skewbox("serve", "--port", watched.port, SKEWBOX_DATA_DIR=str(tmp_path))
    assert result.returncode == 1
    assert "another --port" in json.loads(result.stderr.splitlines()[-1])["message"]


def read_answer(connection):
    response = HTTPResponse(connection)
    response.begin()
    return response.status, json.load(response)


def refuses_connections(server):
    try:
        socket.create_connection(("127.0.0.1", server.port)).close()
    except ConnectionError:
        return True
    return False


def test_sigterm_finishes_requests_and_the_next_server_finishes_jobs(site, tmp_path):
    chip = site.folder / "chip.tif"
    body, settings = chip.read_bytes(), {"SKEWBOX_INPUT_ROOTS": site.url}
    with serving(tmp_path, **settings) as server:
        # As Prometheus asks, from another container.
        assert server.client.get("/metrics", headers={"Host": "server:8000"}).status_code == 200
        expected = server.detect(chip, min_score=0.05)
        with server.start_upload(body[:100], len(body), "?min_score=0.05") as connection:
            wait_until(server.uploads)
            # Until the server is stopping, the job's second input cannot be read.
            told = False
            urls = [f"{site.url}/chip.tif", f"{site.url}/plain.tif"]
            site.on_request = lambda: "plain" in site.requests[-1] and wait_until(lambda: told)
            job = submit(server.client, *urls, min_score=0.05)
            reaches(server.client, job, lambda shown: shown["status"] == "running")
            server.process.terminate()
            wait_until(lambda: refuses_connections(server))
            connection.sendall(body[100:])
            status, answer = read_answer(connection)
            told = True
        assert (status, answer["features"]) == (200, expected["features"])
        assert server.process.wait(60) == 0
        assert {line["level"] for line in server.log()} == {"info"}

    asked = len(site.requests)
    with (
        serving(tmp_path, SKEWBOX_SHUTDOWN_SECONDS="1", **settings) as server,
        ThreadPoolExecutor() as pool,
    ):
        assert finished(server.client, job)["status"] == "successful"
        assert "/plain.tif" in site.requests[asked:]
        assert objects(server.client.get(f"{job}/results?input=0").json()) == objects(expected)

        # Neither of these would end within the second that they are given.
        endless = pool.submit(server.post, busy_scene(tmp_path / "a.tif", 2000, 2000), scale=16)
        wait_until(lambda: readings(server)["skewbox_tiles_waiting", "nano", "requests"])
        with server.start_upload(body[:100], len(body)) as stalled:
            wait_until(lambda: len(server.uploads()) == 2)
            server.process.terminate()
            assert read_answer(stalled)[0] == 503
        assert_problem(endless.result(), 503, "the server is stopping")
        assert server.process.wait(60) == 0
        assert not [line for line in server.log() if "traceback" in line]
        assert not server.uploads()
