"""Range requests over HTTP and S3. GDAL's own would follow any redirect and cache any failure."""

import functools
import logging
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from http.cookiejar import CookieJar, DefaultCookiePolicy
from typing import Any, TypeVar

import httpx

from skewbox.model.errors import SkewboxError
from skewbox.service.core.addresses import Roots, confine, shown
from skewbox.service.core.errors import (
    ChangedError,
    ForbiddenError,
    MissingError,
    OptionError,
    TransientError,
    UnusableImageError,
)

CONNECT_SECONDS, READ_SECONDS = 10, 30

T = TypeVar("T")
# Told a response's status, headers and body.
Receive = Callable[[int, Mapping[str, str], Iterable[bytes]], T]

_MAX_REDIRECTS, _LISTING_ATTEMPTS = 5, 3
_TRANSIENT_CODES = ("ExpiredToken", "TokenRefreshRequired", "RequestTimeout")
_MOST_RETRY_AFTER_SECONDS = 30
# From a server that ignores ranges.
MAX_WHOLE_BYTES = 32 << 20


def get(url: str, span: str, receive: Receive[T]) -> T:
    from botocore.exceptions import ClientError

    bucket, key = _split(url)
    if not key or key.endswith("/"):
        return receive(404, {}, ())
    with _naming_faults(url):
        try:
            response = _s3_client().get_object(Bucket=bucket, Key=key, Range=span, **_payer())
        except ClientError as error:
            _raise_if_transient(url, error.response)
            return receive(_status(error.response), {}, ())
        with closing(response["Body"]) as body:
            headers = response["ResponseMetadata"]["HTTPHeaders"]
            return receive(_status(response), headers, body.iter_chunks(1 << 18))


def keys_under(url: str, refuse: Callable[[int], Exception]) -> Iterator[str]:
    """The rest of each key below the prefix, which ends at a slash."""
    from botocore.exceptions import ClientError

    bucket, prefix = _split(url.rstrip("/") + "/")
    with _naming_faults(url):
        try:
            pages = _s3_client(_LISTING_ATTEMPTS).get_paginator("list_objects_v2")
            for page in pages.paginate(Bucket=bucket, Prefix=prefix, **_payer()):
                keys = (item["Key"] for item in page.get("Contents", ()))
                yield from (key.removeprefix(prefix) for key in keys if not key.endswith("/"))
        except ClientError as error:
            _raise_if_transient(url, error.response)
            raise refuse(_status(error.response)) from None


def _payer() -> dict[str, str]:
    is_requester = os.environ.get("AWS_REQUEST_PAYER", "").lower() == "requester"
    return {"RequestPayer": "requester"} if is_requester else {}


def _raise_if_transient(url: str, response: Mapping[str, Any]) -> None:
    """Raises for the faults that S3 answers with 400, although another try may succeed."""
    if (code := response.get("Error", {}).get("Code")) in _TRANSIENT_CODES:
        # The next client reads the credentials afresh.
        _client_for.cache_clear()
        raise TransientError(f"the server of {shown(url)} answered {code}; try again")


def _split(url: str) -> tuple[str, str]:
    bucket, _, key = url.removeprefix("s3://").partition("/")
    return bucket, key


def _status(response: Mapping[str, Any]) -> int:
    return response["ResponseMetadata"]["HTTPStatusCode"]


@contextmanager
def _naming_faults(url: str) -> Iterator[None]:
    from botocore import exceptions
    from urllib3.exceptions import HTTPError

    try:
        yield
    except (
        exceptions.ConnectionError,
        exceptions.HTTPClientError,
        exceptions.IncompleteReadError,
        HTTPError,
    ) as error:
        raise TransientError(
            f"the connection to {shown(url)} failed ({type(error).__name__}); try again"
        ) from None
    except exceptions.BotoCoreError as error:
        raise OptionError(
            f"{shown(url)} cannot be asked for ({type(error).__name__}); check it and the AWS "
            "settings"
        ) from None


def _s3_client(attempts: int = 1) -> Any:
    # Without credentials, boto would otherwise ask the instance metadata address for some.
    if os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() != "false":
        os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    variables = frozenset(item for item in os.environ.items() if item[0][:4] == "AWS_")
    return _client_for(variables, attempts)


@functools.lru_cache(maxsize=2)
def _client_for(variables: frozenset[tuple[str, str]], attempts: int) -> Any:
    import boto3
    from botocore import UNSIGNED
    from botocore.config import Config

    session = boto3.Session()
    is_anonymous = os.environ.get("AWS_NO_SIGN_REQUEST", "").upper() in ("YES", "TRUE", "ON", "1")
    config = Config(
        signature_version=UNSIGNED if is_anonymous or not session.get_credentials() else None,
        connect_timeout=CONNECT_SECONDS,
        read_timeout=READ_SECONDS,
        retries={"mode": "standard", "total_max_attempts": attempts},
        max_pool_connections=32,
    )
    return session.client("s3", config=config)


@dataclass(frozen=True)
class ByteRange:
    start: int
    data: bytes
    # The whole file's size and version.
    size: int
    version: str


def fetch(
    url: str,
    start: int,
    stop: int,
    roots: Roots,
    pauses: Iterable[float],
    proceed: Callable[[], None],
) -> ByteRange:
    """Fetches at least the bytes from `start` to `stop`, or to the file's end."""
    whole = _fetch_part(url, start, stop, roots, pauses, proceed)
    # A server may send less than was asked for, if it says so.
    while (end := whole.start + len(whole.data)) < min(stop, whole.size):
        part = _fetch_part(url, end, stop, roots, pauses, proceed)
        if (part.start, part.version) != (end, whole.version):
            raise ChangedError(f"{shown(url)} changed while it was being read; try again")
        whole = replace(whole, data=whole.data + part.data)
    return whole


def _fetch_part(
    url: str,
    start: int,
    stop: int,
    roots: Roots,
    pauses: Iterable[float],
    proceed: Callable[[], None],
) -> ByteRange:
    span, asked_pause = f"bytes={start}-{stop - 1}", 0.0

    def receive(status: int, headers: Mapping[str, str], body: Iterable[bytes]) -> ByteRange:
        nonlocal asked_pause
        seconds = headers.get("retry-after", "")
        asked_pause = min(float(seconds), _MOST_RETRY_AFTER_SECONDS) if seconds.isdecimal() else 0
        return _receive(shown(url), range(start, stop), status, headers, body, proceed)

    def attempt() -> ByteRange:
        proceed()
        return get(url, span, receive) if url.startswith("s3:") else _get(url, span, roots, receive)

    for pause in pauses:
        try:
            return attempt()
        except TransientError:
            until = time.monotonic() + max(pause, asked_pause)
            while (left := until - time.monotonic()) > 0:
                proceed()
                time.sleep(min(left, 0.2))
    return attempt()


@functools.cache
def _http_client() -> httpx.Client:
    # It logs each URL whole, signature included.
    logging.getLogger("httpx").setLevel(logging.WARNING)
    # It serves every user, so it keeps no cookies.
    return httpx.Client(
        timeout=httpx.Timeout(READ_SECONDS, connect=CONNECT_SECONDS),
        headers={"Accept-Encoding": "identity", "User-Agent": "skewbox"},
        cookies=CookieJar(DefaultCookiePolicy(allowed_domains=[])),
    )


def _get(url: str, span: str, roots: Roots, receive: Receive[ByteRange]) -> ByteRange:
    name = shown(url)
    try:
        for _ in range(_MAX_REDIRECTS + 1):
            with _http_client().stream("GET", url, headers={"Range": span}) as response:
                if response.next_request is None:
                    return receive(response.status_code, response.headers, response.iter_raw())
                target = str(response.next_request.url)
            if not target.startswith(("https:", url.partition("/")[0])):
                raise ForbiddenError(f"{name} redirects to a less secure kind of address")
            url = str(confine(target, roots, f"{name} redirects to an address that"))
    except ImportError:
        raise OptionError(f"{name} needs the SOCKS proxy; run pip install 'httpx[socks]'") from None
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            raise UnusableImageError(
                f"{name} has a certificate that is not trusted; see SSL_CERT_FILE"
            ) from None
        # The error's own text may quote the URL.
        raise TransientError(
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
) -> ByteRange:
    if status == 416:
        # The file is empty, or has shrunk.
        return ByteRange(0, b"", 0, "")
    if status not in (200, 206):
        raise refusal(name, status)
    if (encoding := headers.get("content-encoding", "").lower()) in (
        "gzip",
        "br",
        "deflate",
        "zstd",
    ):
        raise UnusableImageError(
            f"the server of {name} compresses it with {encoding}, so it cannot be read in parts; "
            "upload the file instead"
        )
    span = re.fullmatch(r"bytes (\d{1,18})-(\d{1,18})/(\d{1,18})", headers.get("content-range", ""))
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
    start, last, size = map(int, span.groups()) if span and status == 206 else (0, -1, len(data))
    if len(data) <= last - start or (size and not data):
        raise TransientError(f"the connection to {name} ended early; try again")
    fingerprint = headers.get("etag") or headers.get("last-modified", "")
    return ByteRange(start, bytes(data), size, f"{size} {fingerprint}")


def refusal(name: str, status: int) -> SkewboxError:
    if status in (404, 410):
        return MissingError(f"{name} does not exist")
    if status in (401, 403):
        return ForbiddenError(
            f"the server of {name} refused access ({status}); check the credentials or signature"
        )
    if status in (408, 429) or status >= 500:
        return TransientError(f"the server of {name} answered {status}; try again")
    return UnusableImageError(f"the server of {name} answered {status}")
