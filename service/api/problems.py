"""Errors as RFC 9457 problem documents."""

from collections.abc import Mapping
from http import HTTPStatus

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from skewbox.model.errors import BackendError, DeviceLostError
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
_STATUSES: dict[type[Exception], int] = {
    ClientDisconnect: 400,
    ForbiddenError: 403,
    MissingError: 404,
    TooLargeError: 413,
    UnknownFormatError: 415,
    UnusableImageError: 422,
    OptionError: 422,
    PassingFaultError: 503,
    BackendError: 503,
    DeviceLostError: 503,
}


class Problem(BaseModel):
    type: str = "about:blank"
    title: str
    status: int
    detail: str


def problem(status: int, detail: str, headers: Mapping[str, str] | None = None) -> JSONResponse:
    body = Problem(title=HTTPStatus(status).phrase, status=status, detail=detail)
    return JSONResponse(body.model_dump(), status, headers, MEDIA_TYPE)


async def _handle(request: Request, error: Exception) -> JSONResponse:
    if isinstance(error, HTTPException):
        return problem(error.status_code, error.detail, error.headers)
    if isinstance(error, RequestValidationError):
        return problem(422, describe_invalid(error.errors()))
    if status := next((_STATUSES[kind] for kind in type(error).__mro__ if kind in _STATUSES), None):
        return problem(status, str(error), {"Retry-After": "10"} if status == 503 else None)
    return problem(500, "the server failed; its log has the cause")


def answer_with_problems(app: FastAPI) -> None:
    for kind in (HTTPException, RequestValidationError, Exception, *_STATUSES):
        app.add_exception_handler(kind, _handle)
