"""`hf://` names, against a small hub on loopback."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

from harness.painted import write_raster
from harness.processes import serving, skewbox
from skewbox.model.store.card import BUNDLED_MODEL, files_of, model_digest
from skewbox.service.cli import models
from support.yolo_graphs import yolo_file

COMMIT = "a" * 40
ROUTE = re.compile(r"(?:/api/models)?/(\w+/\w+)(?:/(revision|tree|resolve)/(\w+)/?([^?]*))?")


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.path, self.headers["User-Agent"]))
        name, action, revision, path = ROUTE.match(self.path).groups()
        if (files := self.server.repositories.get(name)) is None:
            return self.answer(b"{}", 404, "RepoNotFound")
        if revision not in (None, "main", "v1", COMMIT):
            return self.answer(b"{}", 404, "RevisionNotFound")
        if action == "resolve":
            return self.answer(files[path])
        tree = [
            {"type": "file", "path": path, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for path, data in files.items()
        ]
        self.answer(json.dumps(tree if action == "tree" else {"id": name, "sha": COMMIT}).encode())

    do_HEAD = do_GET

    def answer(self, body, status=200, error=""):
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("X-Error-Code", error)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path):
    source = yolo_file(tmp_path / "a.onnx", [(40, 30, 30, 10, 0, 0.9, 0)])
    models.import_weights(source, tmp_path / "boats")
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.requests, server.repositories = [], {"acme/other": {"model.pt": b"unwanted"}}
        for name, folder in (("acme/boats", tmp_path / "boats"), ("acme/nano", BUNDLED_MODEL)):
            files = {path.name: path.read_bytes() for path in files_of(folder)}
            server.repositories[name] = files | {"model.pt": b"unwanted"}
        server.environment = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "home"),
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": "0",
            "HF_TOKEN": "",
            "NO_PROXY": "127.0.0.1",
        }
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_one_server_serves_two_hub_models_which_then_load_offline(hub, tmp_path):
    pixels = np.zeros((100, 100, 3), np.uint8)
    pixels[1, 2] = 255
    image = write_raster(tmp_path / "a.tif", pixels)
    models = ("--model", "hf://acme/nano", "--model", "hf://acme/boats@v1")
    with serving(tmp_path, *models, **hub.environment) as server:
        assert server.detect(image)["metadata"]["model"] == "nano"
        assert server.detect(image, model="boats")["metadata"]["counts"] == {"ship": 1}
        assert server.client.get("/models").is_success
    for path, agent in hub.requests:
        assert "acme" in path
        assert "model.pt" not in path
        assert "torch" not in agent

    hub.shutdown()
    hub.server_close()
    copied = skewbox("export", "hf://acme/boats@v1", "-o", tmp_path / "copy", **hub.environment)
    assert copied.returncode == 0, copied.stderr
    assert model_digest(tmp_path / "copy") == model_digest(tmp_path / "boats")
    assert "cannot be reached" in refusal("hf://acme/other", hub, tmp_path)


def refusal(name, hub, tmp_path):
    done = skewbox("export", name, "-o", tmp_path / "unused", **hub.environment)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1), done.stderr
    return done.stderr


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("hf://acme/missing", "does not exist"),
        ("hf://acme/boats@v2", "no revision v2"),
        ("hf://acme/other", "skewbox import"),
        ("hf://boats", "hf://owner/name"),
    ],
)
def test_a_name_that_gives_no_model_is_refused_in_one_line(hub, tmp_path, name, message):
    assert message in refusal(name, hub, tmp_path)
