"""Range requests over HTTP and S3. GDAL's own would follow any redirect and cache any failure."""

import functools
import logging
import re
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from http.cookiejar import CookieJar, DefaultCookiePolicy

import httpx

from skewbox.model.errors import SkewboxError
from skewbox.service.scene.errors import (
    ForbiddenError,
    MissingError,
    PassingFaultError,
    UnusableImageError,
)
from skewbox.service.scene.sources import s3
from skewbox.service.scene.sources.roots import Roots, confine
from skewbox.service.scene.sources.source import shown

_PAUSES = (0.2, 1.0)
_MAX_REDIRECTS = 5
# From a server that ignores ranges.
MAX_WHOLE_BYTES = 32 << 20

# It logs each URL whole, signature included.
logging.getLogger("httpx").setLevel(logging.WARNING)


@dataclass(frozen=True)
class Piece:
    start: int
    data: bytes
    # Of the whole file.
    size: int
    version: str


def fetch(url: str, start: int, stop: int, roots: Roots, proceed: Callable[[], None]) -> Piece:
    """At least the bytes from `start` to `stop`, or to the file's end."""
    span = f"bytes={start}-{stop - 1}"

    def receive(status: int, headers: Mapping[str, str], body: Iterable[bytes]) -> Piece:
        return _receive(shown(url), range(start, stop), status, headers, body, proceed)

    def attempt() -> Piece:
        proceed()
        return (
            s3.get(url, span, receive) if url.startswith("s3:") else _get(url, span, roots, receive)
        )

    for pause in _PAUSES:
        try:
            return attempt()
        except PassingFaultError:
            time.sleep(pause)
    return attempt()


@functools.cache
def _client() -> httpx.Client:
    # It serves every user, so it keeps no cookies.
    return httpx.Client(
        timeout=httpx.Timeout(s3.READ_SECONDS, connect=s3.CONNECT_SECONDS),
        headers={"Accept-Encoding": "identity", "User-Agent": "skewbox"},
        cookies=CookieJar(DefaultCookiePolicy(allowed_domains=[])),
    )


def _get(url: str, span: str, roots: Roots, receive: s3.Receive[Piece]) -> Piece:
    name = shown(url)
    try:
        for _ in range(_MAX_REDIRECTS + 1):
            with _client().stream("GET", url, headers={"Range": span}) as response:
                if response.next_request is None:
                    return receive(response.status_code, response.headers, response.iter_raw())
                target = str(response.next_request.url)
            if not target.startswith(("https:", url.partition("/")[0])):
                raise ForbiddenError(f"{name} redirects to a less secure kind of address")
            url = str(confine(target, roots, f"{name} redirects to an address that"))
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            raise UnusableImageError(
                f"{name} has a certificate that is not trusted; see SSL_CERT_FILE"
            ) from None
        # The error's own text may quote the URL.
        raise PassingFaultError(
            f"the connection to {name} failed ({type(error).__name__}); try again"
        ) from None
    raise UnusableImageError(f"{name} redirects more than {_MAX_REDIRECTS} times")


def _receive(
    name: str,
    wanted: range,
    status: int,
    headers: Mapping[str, str],
    body: Iterable[bytes],
    proceed: Callable[[], None],
) -> Piece:
    if status == 416:
        # The file is empty, or has shrunk.
        return Piece(0, b"", 0, "")
    if status not in (200, 206):
        raise refusal(name, status)
    span = re.fullmatch(r"bytes (\d{1,18})-\d+/(\d{1,18})", headers.get("content-range", ""))
    unranged = UnusableImageError(
        f"the server of {name} does not answer range requests; upload the file instead"
    )
    if status == 206 and not (span and int(span[1]) == wanted.start):
        raise unranged
    if int(headers.get("content-length", 0)) > max(len(wanted), MAX_WHOLE_BYTES):
        raise unranged
    data = bytearray()
    for chunk in body:
        proceed()
        data += chunk
        if len(data) > max(len(wanted), MAX_WHOLE_BYTES):
            raise unranged
    start, size = (wanted.start, int(span[2])) if span and status == 206 else (0, len(data))
    if start + len(data) < min(wanted.stop, size):
        raise PassingFaultError(f"the connection to {name} ended early; try again")
    stamp = headers.get("etag") or headers.get("last-modified", "")
    return Piece(start, bytes(data), size, f"{size} {stamp}")


def refusal(name: str, status: int) -> SkewboxError:
    if status in (404, 410):
        return MissingError(f"{name} does not exist")
    if status in (401, 403):
        return ForbiddenError(
            f"the server of {name} refused access ({status}); check the credentials or signature"
        )
    if status in (408, 429) or status >= 500:
        return PassingFaultError(f"the server of {name} answered {status}; try again")
    return UnusableImageError(f"the server of {name} answered {status}")
