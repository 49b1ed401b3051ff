"""What every request passes through: the check of its key, then its id, log line and metrics."""

import asyncio
import logging
import re
import secrets
import time
from dataclasses import dataclass, field
from typing import Any

from fastapi import HTTPException
from fastapi.requests import HTTPConnection
from fastapi.security import HTTPBearer
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from skewbox.service.api.metrics import Metrics
from skewbox.service.api.responses import problem
from skewbox.service.core.addresses import is_loopback
from skewbox.service.core.errors import OptionError
from skewbox.service.core.logs import logging_about
from skewbox.service.core.settings import Settings
from skewbox.service.core.stopwatch import Stopwatch

_SANE_ID = re.compile(r"[\w.:=+/-]{1,128}", re.ASCII)
# Machines ask for these every few seconds.
_PROBES = ("/healthz", "/readyz", "/metrics")
_MAX_LOGGED_CHARACTERS = 1000

_log = logging.getLogger("skewbox.requests")


def _names_loopback(header: str | None) -> bool:
    return is_loopback(re.sub(r":\d*$", "", header or "").strip("[]").lower())


def check_exposure(settings: Settings) -> None:
    address = settings.published_on or settings.host
    if not (settings.api_key or settings.allow_anonymous or is_loopback(address.strip("[]"))):
        raise OptionError(
            f"listening on {address} would let anyone use the server; set SKEWBOX_API_KEY, or "
            "SKEWBOX_ALLOW_ANONYMOUS=true on a network that you trust"
        )


class KeyCheck(HTTPBearer):
    """A dependency that refuses a request by its headers, before its body is read."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(scheme_name="key", description="SKEWBOX_API_KEY, if the server has one")
        self._key = settings.api_key.get_secret_value().encode() if settings.api_key else None
        self._any_host = settings.allow_anonymous

    async def __call__(self, request: HTTPConnection) -> None:
        if self._key:
            scheme, _, key = request.headers.get("authorization", "").partition(" ")
            if not (
                secrets.compare_digest(key.encode("latin-1"), self._key)
                and scheme.lower() == "bearer"
            ):
                detail = "send the server's key as 'Authorization: Bearer KEY'"
                raise HTTPException(401, detail, {"WWW-Authenticate": "Bearer"})
            return
        # A web page can post to loopback, or point a name of its own at it.
        host, origin = request.headers.get("host"), request.headers.get("origin")
        if not (self._any_host or _names_loopback(host)):
            raise HTTPException(403, "without SKEWBOX_API_KEY, the Host header must name loopback")
        if origin is not None and origin.partition("://")[2] != host:
            raise HTTPException(
                403, "without SKEWBOX_API_KEY, requests from other sites are refused"
            )


@dataclass
class _Exchange:
    id: str
    forward: Send
    status: int = 0
    headers: list[tuple[bytes, bytes]] = field(default_factory=list)

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status = message["status"]
            self.headers = [*message.get("headers", ()), (b"x-request-id", self.id.encode())]
            message = {**message, "headers": self.headers}
        await self.forward(message)


class RequestLogger:
    """Middleware that gives each request an id, a log line and its place in the metrics.

    Handlers find a `stopwatch` in the request's state, and may leave a `detail`.
    """

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app, self._metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        given = Headers(scope=scope).get("x-request-id", "")
        exchange = _Exchange(given if _SANE_ID.fullmatch(given) else secrets.token_hex(8), send)
        scope.setdefault("state", {})["stopwatch"] = Stopwatch()
        started = time.perf_counter()
        with logging_about(request_id=exchange.id), self._metrics.in_flight.track_inprogress():
            try:
                await self._app(scope, receive, exchange.send)
            except asyncio.CancelledError:
                # Only the end of the server's grace period cancels a request.
                detail = "the server is stopping; send the request again, or use /jobs"
                await _fail(scope, receive, exchange, 503, detail)
            except Exception:  # noqa: BLE001 - it is logged.
                _log.exception("The request failed")
                await _fail(
                    scope, receive, exchange, 500, "the server failed; its log has the cause"
                )
            self._record(scope, exchange, time.perf_counter() - started)

    def _record(self, scope: Scope, exchange: _Exchange, seconds: float) -> None:
        method, status, state = scope["method"], exchange.status, scope["state"]
        route, stopwatch = getattr(scope.get("route"), "path", "other"), state["stopwatch"]
        self._metrics.count(method, route, status, seconds, stopwatch)
        level = logging.DEBUG if route in _PROBES and status == 200 else logging.INFO
        level = logging.ERROR if status == 500 else logging.WARNING if status > 500 else level
        if not _log.isEnabledFor(level):
            return
        path = scope["path"][:_MAX_LOGGED_CHARACTERS]
        fields: dict[str, Any] = {"method": method, "path": path, "route": route, "status": status}
        fields |= {"seconds": round(seconds, 4), "client": (scope.get("client") or [None])[0]}
        if stopwatch.seconds:
            fields["stages"] = {name: round(s, 4) for name, s in stopwatch.seconds.copy().items()}
        if "detail" in state:
            fields["detail"] = state["detail"][:_MAX_LOGGED_CHARACTERS]
        if route.startswith("/jobs"):
            named = Headers(raw=exchange.headers).get("location", path).split("/")
            fields |= {"job": named[2]} if len(named) > 2 else {}
        _log.log(level, "%s %s %d", method, path, status, extra={"fields": fields})


async def _fail(
    scope: Scope, receive: Receive, exchange: _Exchange, status: int, detail: str
) -> None:
    """An answer that has begun is left unfinished, so the server drops its connection."""
    if not exchange.status:
        headers = {"Connection": "close"} | ({"Retry-After": "10"} if status == 503 else {})
        await problem(status, detail, headers)(scope, receive, exchange.send)
    exchange.status, scope["state"]["detail"] = status, detail
