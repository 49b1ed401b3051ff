"""What /detect and /jobs share: the query, a response in any format, and RFC 9457 problems."""

import json
from collections.abc import AsyncIterator, Callable, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack
from http import HTTPStatus
from typing import Any
from urllib.parse import quote

import anyio
from anyio import to_thread
from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, Response, StreamingResponse
from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Scope, Send

from skewbox.model.errors import BackendError, DeviceLostError
from skewbox.service.core.errors import (
    BusyError,
    ClientLeftError,
    ConflictError,
    ForbiddenError,
    MissingError,
    OptionError,
    TooLargeError,
    TransientError,
    UnknownFormatError,
    UnusableImageError,
)
from skewbox.service.core.limits import naming_a_full_disk
from skewbox.service.core.logs import subject
from skewbox.service.core.parsing import describe_invalid
from skewbox.service.inference.batcher import Batcher
from skewbox.service.inference.options import DetectOptions
from skewbox.service.inference.plan import check_options
from skewbox.service.writers import check_format

MEDIA_TYPE = "application/problem+json"
DESCRIPTIONS = {
    "4XX": "The request is at fault: 401 for the key, 403 outside the input roots, 404, 408 for a "
    "stalled upload, 409 for results that are not ready, 413 over a limit, 415 for an unknown "
    "format, 422 for a bad parameter or image. After 429, wait for Retry-After",
    "5XX": "503 when the server is short of disk or memory, lost a connection or is stopping: wait "
    "for Retry-After. 500 is a fault of its own",
}
_STATUSES: dict[type[Exception], int] = {
    ClientDisconnect: 400,
    ClientLeftError: 400,
    BusyError: 429,
    ForbiddenError: 403,
    MissingError: 404,
    ConflictError: 409,
    TooLargeError: 413,
    UnknownFormatError: 415,
    UnusableImageError: 422,
    OptionError: 422,
    TransientError: 503,
    BackendError: 503,
    DeviceLostError: 503,
}

PROBLEMS: dict[int | str, dict[str, Any]] = {
    status: {"description": text} for status, text in DESCRIPTIONS.items()
}
# Proxies refuse a response whose headers pass 4 KiB or so.
_MAX_WARNINGS_BYTES = 3000
# A client that reads nothing for this long is dropped.
_MAX_SEND_SECONDS = 300
_BYTES_A_SEND = 256 << 10


class Problem(BaseModel):
    """An RFC 9457 problem document."""

    type: str = "about:blank"
    title: str
    status: int
    detail: str = Field(description="The cause and the remedy")
    request_id: str | None = Field(
        description="The id by which to find the request in the server's log"
    )


def problem(status: int, detail: str, headers: Mapping[str, str] | None = None) -> JSONResponse:
    body = Problem(
        title=HTTPStatus(status).phrase,
        status=status,
        detail=detail,
        request_id=subject().get("request_id"),
    )
    return JSONResponse(body.model_dump(), status, headers, MEDIA_TYPE)


async def _handle(request: Request, error: Exception) -> JSONResponse:
    headers: Mapping[str, str] | None = None
    if isinstance(error, HTTPException):
        status, detail, headers = error.status_code, error.detail, error.headers
    elif isinstance(error, RequestValidationError):
        status, detail = 422, describe_invalid(error.errors())
    else:
        status = next(_STATUSES[kind] for kind in type(error).__mro__ if kind in _STATUSES)
        detail = "the client left" if isinstance(error, ClientDisconnect) else str(error)
        headers = {429: {"Retry-After": "1"}, 503: {"Retry-After": "10"}}.get(status)
    request.state.detail = detail
    return problem(status, detail, headers)


def answer_with_problems(app: FastAPI) -> None:
    for kind in (HTTPException, RequestValidationError, *_STATUSES):
        app.add_exception_handler(kind, _handle)


class DetectionQuery(DetectOptions):
    model: str | None = Field(None, description="One of the served models. Default: the first")

    def options(self, aoi: str | None = None) -> DetectOptions:
        """The options alone, with the form's `aoi` if it had one."""
        values = self.model_dump(include=set(DetectOptions.model_fields), exclude_none=True)
        if aoi is not None:
            if self.aoi is not None:
                raise OptionError("aoi is in both the query and the form; send it once")
            values["aoi"] = aoi
        return DetectOptions.parse(**values)


def choose_batcher(query: DetectionQuery, batchers: Mapping[str, Batcher]) -> Batcher:
    """Finds the model's batcher, and refuses what can be refused before the body is read."""
    batcher = batchers.get(query.model or next(iter(batchers)))
    if batcher is None:
        raise HTTPException(404, f"model: {query.model!r} is not served; use {', '.join(batchers)}")
    check_options(query, batcher.runtime.card)
    check_format(query.format, query.crs)
    return batcher


def file_headers(media_type: str, file_name: str, warnings: Sequence[str] | None) -> dict[str, str]:
    """Makes a file's headers. `warnings` is None for a format that holds them itself."""
    headers = {"Content-Type": media_type, "X-Content-Type-Options": "nosniff"}
    if not (media_type.startswith("text/") or "json" in media_type):
        encoded = quote(file_name, safe="", errors="replace")
        form = f'="{encoded}"' if encoded == file_name else f"*=UTF-8''{encoded}"
        headers["Content-Disposition"] = f"attachment; filename{form}"
    if warnings is not None:
        kept = list(warnings[:50])
        while len(json.dumps(kept)) > _MAX_WARNINGS_BYTES:
            kept.pop()
        if len(kept) < len(warnings):
            kept.append(f"{len(warnings) - len(kept)} more warnings; format=geojson has them all.")
        headers["Skewbox-Warnings"] = json.dumps(kept).replace("\x7f", "\\u007f")
    return headers


class FileStream(StreamingResponse):
    """Sends what `write` yields, then closes `resources`, even if the client leaves first."""

    def __init__(
        self, write: Callable[[], Iterator[bytes]], headers: Mapping[str, str], resources: ExitStack
    ) -> None:
        super().__init__((), headers=headers)
        self._write, self._resources = write, resources

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_in_time(message: Message) -> None:
            with anyio.fail_after(_MAX_SEND_SECONDS):
                await send(message)

        chunks = self._chunks()
        try:
            with scope["state"]["stopwatch"].stage("write"):
                # A failure to start can still be answered with a problem document.
                first = await to_thread.run_sync(_gather, chunks)
                if len(first) < _BYTES_A_SEND:
                    await Response(first, headers=self.headers)(scope, receive, send_in_time)
                    return
                self.body_iterator = self._stream(first, chunks)
                await super().__call__(scope, receive, send_in_time)
        finally:
            with anyio.CancelScope(shield=True):
                await to_thread.run_sync(chunks.close)

    def _chunks(self) -> Generator[bytes, None, None]:
        with self._resources, naming_a_full_disk():
            yield from self._write()

    @staticmethod
    async def _stream(chunk: bytes, rest: Iterator[bytes]) -> AsyncIterator[bytes]:
        while chunk:
            yield chunk
            chunk = await to_thread.run_sync(_gather, rest)


def _gather(chunks: Iterator[bytes]) -> bytes:
    """Joins enough chunks to repay the change of thread. Anything less is the end."""
    gathered, size = [], 0
    while size < _BYTES_A_SEND and (chunk := next(chunks, None)) is not None:
        gathered.append(chunk)
        size += len(chunk)
    return b"".join(gathered)
