"""Errors as RFC 9457 problem documents."""

from collections.abc import Mapping
from http import HTTPStatus

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from skewbox.model.errors import BackendError, DeviceLostError
from skewbox.service.jobs.errors import ConflictError
from skewbox.service.logs import subject
from skewbox.service.scene.errors import (
    ForbiddenError,
    MissingError,
    OptionError,
    PassingFaultError,
    TooLargeError,
    UnknownFormatError,
    UnusableImageError,
)
from skewbox.service.scene.options import describe_invalid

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
    ForbiddenError: 403,
    MissingError: 404,
    ConflictError: 409,
    TooLargeError: 413,
    UnknownFormatError: 415,
    UnusableImageError: 422,
    OptionError: 422,
    PassingFaultError: 503,
    BackendError: 503,
    DeviceLostError: 503,
}


class Problem(BaseModel):
    """An RFC 9457 problem document."""

    type: str = "about:blank"
    title: str
    status: int
    detail: str = Field(description="The cause and the remedy")
    request_id: str | None = Field(description="Finds the request in the server's log")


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
        headers = {"Retry-After": "10"} if status == 503 else None
    request.state.detail = detail
    return problem(status, detail, headers)


def answer_with_problems(app: FastAPI) -> None:
    for kind in (HTTPException, RequestValidationError, *_STATUSES):
        app.add_exception_handler(kind, _handle)
