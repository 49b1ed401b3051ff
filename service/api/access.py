"""Who may use the server."""

import ipaddress
import re
import secrets

from fastapi import HTTPException
from fastapi.requests import HTTPConnection
from fastapi.security import HTTPBearer

from skewbox.service.scene.errors import OptionError
from skewbox.service.settings import Settings


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def _names_loopback(header: str | None) -> bool:
    return is_loopback(re.sub(r":\d*$", "", header or "").strip("[]").lower())


def check_exposure(settings: Settings) -> None:
    address = settings.published_on or settings.host
    if not (settings.api_key or settings.allow_anonymous or is_loopback(address.strip("[]"))):
        raise OptionError(
            f"listening on {address} would let anyone use the server; set SKEWBOX_API_KEY, or "
            "SKEWBOX_ALLOW_ANONYMOUS=true on a network that you trust"
        )


class Gate(HTTPBearer):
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
