"""S3 and its likes, with the endpoint and credentials of the usual AWS variables."""

import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any, TypeVar

from skewbox.service.scene.errors import OptionError, PassingFaultError
from skewbox.service.scene.sources.source import shown

CONNECT_SECONDS, READ_SECONDS = 10, 30

T = TypeVar("T")
# Told a response's status, headers and body.
Receive = Callable[[int, Mapping[str, str], Iterable[bytes]], T]


def get(url: str, span: str, receive: Receive[T]) -> T:
    from botocore.exceptions import ClientError

    bucket, key = _split(url)
    if not key or key.endswith("/"):
        return receive(404, {}, ())
    with _naming_faults(url):
        try:
            response = _client().get_object(Bucket=bucket, Key=key, Range=span)
        except ClientError as error:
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
            for page in (
                _client().get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix)
            ):
                keys = (item["Key"] for item in page.get("Contents", ()))
                yield from (key.removeprefix(prefix) for key in keys if not key.endswith("/"))
        except ClientError as error:
            raise refuse(_status(error.response)) from None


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
        raise PassingFaultError(
            f"the connection to {shown(url)} failed ({type(error).__name__}); try again"
        ) from None
    except exceptions.BotoCoreError as error:
        raise OptionError(
            f"{shown(url)} cannot be asked for ({type(error).__name__}); check it and the AWS "
            "settings"
        ) from None


def _client() -> Any:
    # Without credentials, boto would otherwise ask the instance metadata address for some.
    if os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() != "false":
        os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    return _client_for(frozenset(item for item in os.environ.items() if item[0][:4] == "AWS_"))


@functools.lru_cache(maxsize=1)
def _client_for(variables: frozenset[tuple[str, str]]) -> Any:
    import boto3
    from botocore import UNSIGNED
    from botocore.config import Config

    session = boto3.Session()
    config = Config(
        signature_version=None if session.get_credentials() else UNSIGNED,
        connect_timeout=CONNECT_SECONDS,
        read_timeout=READ_SECONDS,
        retries={"total_max_attempts": 1},
        max_pool_connections=32,
    )
    return session.client("s3", config=config)
