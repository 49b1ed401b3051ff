"""Real servers on loopback: one for HTTP range requests, and moto's for S3."""

import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import boto3


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        site, name = self.server, unquote(self.path.partition("?")[0])
        site.requests.append(self.path)
        site.last_headers = self.headers
        site.on_request()
        path = site.folder / name.lstrip("/")
        if name in site.redirects:
            return self._answer(302, b"", {"Location": site.redirects[name]})
        if site.refusals:
            return self._answer(*site.refusals.pop(0))
        if not path.is_file():
            return self._answer(404, b"", {})
        status = path.stat()
        headers = {"ETag": f'"{status.st_mtime_ns}"'}
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if not (span and site.ranges):
            return self._answer(200, path.read_bytes(), headers)
        with path.open("rb") as file:
            start = file.seek(int(span[1]))
            body = file.read(min(int(span[2]) + 1 - start, site.most_bytes))
        headers["Content-Range"] = f"bytes {start}-{start + len(body) - 1}/{status.st_size}"
        self._answer(206 if body else 416, body, headers)

    do_HEAD = do_GET

    def _answer(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.server.drops():
            body, self.close_connection = body[: len(body) // 2], True
        self.server.sent += len(body)
        with suppress(ConnectionError):
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@contextmanager
def http_site(folder):
    """Serves a folder at `url`, and records the `requests` and the bytes `sent`.

    Set `redirects`, `ranges`, `most_bytes`, `drops` or `on_request` to make it behave as other
    servers do. Each of `refusals` is the status, body and headers of one coming answer.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as site:
        site.folder, site.url = folder, f"http://127.0.0.1:{site.server_port}"
        site.requests, site.sent, site.redirects, site.ranges = [], 0, {}, True
        site.refusals, site.most_bytes = [], 1 << 62
        site.drops = site.on_request = lambda: False
        threading.Thread(target=site.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield site
        finally:
            site.shutdown()


@contextmanager
def s3_server():
    """Yields a client, and the environment that leads skewbox to the same server."""
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    environment = {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": "testing",
        "AWS_SECRET_ACCESS_KEY": "testing",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    try:
        session = boto3.Session("testing", "testing", region_name="us-east-1")
        yield session.client("s3", endpoint_url=endpoint), environment
    finally:
        server.stop()
