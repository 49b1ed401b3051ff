"""The installed command, run as a user would run it."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx

SKEWBOX = Path(sys.executable).with_name("skewbox")


def skewbox(*arguments, **environment):
    return subprocess.run(
        [SKEWBOX, *map(str, arguments)],
        capture_output=True,
        text=True,
        env=os.environ | environment,
        timeout=600,
    )


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)


def assert_problem(response, status, cause):
    assert response.status_code == status, response.text
    assert response.headers["content-type"] == "application/problem+json"
    assert response.json()["status"] == status
    assert cause in response.json()["detail"]


@dataclass
class Server:
    client: httpx.Client
    port: int
    process: subprocess.Popen
    data_dir: Path

    def post(self, path, **parameters):
        return self.client.post("/detect", files={"image": path.read_bytes()}, params=parameters)

    def detect(self, path, **parameters):
        return self.post(path, **parameters).raise_for_status().json()

    def start_upload(self, body, length, query=""):
        """A connection that has sent `body`, of the `length` bytes that it promised."""
        connection = socket.create_connection(("127.0.0.1", self.port), timeout=60)
        key = self.client.headers.get("Authorization", "none")
        head = f"POST /detect{query} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n"
        connection.sendall(f"{head}Authorization: {key}\r\n\r\n".encode() + body)
        return connection

    def temporary_files(self):
        """All that requests in flight have put in the data folder."""
        return list(self.data_dir.glob("uploads/*/*/"))

    def uploads(self):
        return list(self.data_dir.rglob("upload"))

    def log(self):
        """Its finished lines."""
        return [json.loads(line) for line in (self.data_dir / "log").read_text().split("\n")[:-1]]

    def is_ready(self):
        assert self.process.poll() is None, (self.data_dir / "log").read_text()
        try:
            return self.client.get("/readyz").is_success
        except httpx.ConnectError:
            return False


@contextmanager
def serving(data_dir, *arguments, command=SKEWBOX, **environment):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with (
        (data_dir / "log").open("w") as log,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=300, trust_env=False) as client,
    ):
        process = subprocess.Popen(
            [command, "serve", "--port", str(port), *map(str, arguments)],
            env=os.environ | {"SKEWBOX_DATA_DIR": str(data_dir)} | environment,
            cwd=data_dir,
            stdout=log,
            stderr=log,
        )
        try:
            server = Server(client, port, process, data_dir)
            wait_until(server.is_ready)
            yield server
        finally:
            process.terminate()
            process.wait(60)
