"""Paths and URLs: their one spelling, their safe display, and their confinement to roots."""

import ipaddress
import os
import posixpath
import re
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import unquote

import httpx

from skewbox.service.core.errors import (
    ForbiddenError,
    MissingError,
    OptionError,
)

# A local file or folder is a Path, and a URL is a string.
Address = str | Path

_URL = re.compile(r"[a-z][a-z0-9+.-]*://", re.IGNORECASE)

# None allows everything.
Roots = Sequence[str] | None

_S3 = re.compile(r"s3://([a-z0-9][\w.-]{1,254})(/.*)?", re.IGNORECASE | re.ASCII)
# What some servers would still take for a step up, after the plain ones have been resolved.
_DISGUISED_DOTS = re.compile(r"[/\\]\.\.\s*([/\\;\0]|$)")


def is_url(text: str) -> bool:
    return bool(_URL.match(text))


def shown(address: Address) -> str:
    """Makes an address fit for messages and logs. A URL's user and query may be secrets."""
    text = str(address)
    if "://" in text or text.startswith("/vsi"):
        text = re.sub(r"://[^/]*@", "://", re.split(r"[?#]", text)[0])
    return printable(text)


def printable(text: str) -> str:
    return "".join(letter if letter.isprintable() else "\ufffd" for letter in text[:1024])


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def normal_root(text: str) -> str:
    if not is_url(text):
        if not (text and Path(text).expanduser().is_dir()):
            raise ValueError(f"{text!r} is not a folder or a URL prefix")
        return os.path.realpath(Path(text).expanduser())
    if re.search(r"[?#*]", text):
        raise ValueError(f"{shown(text)} must be a plain prefix, with no query or wildcard")
    try:
        return normal_url(text)
    except OptionError as error:
        raise ValueError(str(error)) from None


def confine(address: Address, roots: Roots, name: str) -> Address:
    """The address with its dots resolved, if it leads to a place inside `roots`."""
    if isinstance(address, str):
        if roots is None:
            return normal_url(address)
        try:
            url = normal_url(address)
        except OptionError as error:
            raise ForbiddenError(str(error)) from None
        steps = _steps(url)
        prefixes = (_steps(root.rstrip("/")) for root in roots if is_url(root))
        if not any(steps[: len(prefix)] == prefix for prefix in prefixes):
            raise _outside(name)
        return url
    if roots is None:
        return address.absolute()
    if (real := _resolved_inside(address, roots)) is None:
        raise _outside(name)
    # A link keeps its own name, since its sidecars lie beside it.
    if real != address and address.name != ".." and (up := _resolved_inside(address.parent, roots)):
        return up / address.name
    return real


def normal_url(text: str) -> str:
    """The one spelling that is both checked and sent."""
    invalid = OptionError(f"{shown(text)} is not a valid https://, http:// or s3:// URL")
    if not text.isprintable():
        raise invalid
    if match := _S3.fullmatch(text):
        # A key is not percent-encoded.
        path = match[2] or "/"
        if {".", ".."} & set(path.split("/")):
            path = posixpath.normpath(path)
        url = f"s3://{match[1]}{path}"
    else:
        place, mark, query = text.partition("#")[0].partition("?")
        try:
            parsed = httpx.URL(re.sub("%2[eE]", ".", place) + mark + query)
            if parsed.scheme not in ("http", "https") or not parsed.host:
                raise invalid
        except (httpx.InvalidURL, UnicodeError):
            raise invalid from None
        if parsed.userinfo:
            raise OptionError(f"{shown(text)} has a user name in it; use a signed URL instead")
        path = parsed.path
        # Parsing again drops a default port that followed a scheme in capitals.
        url = str(httpx.URL(str(parsed.copy_with(raw_path=parsed.raw_path))))
    while (decoded := unquote(path)) != path:
        path = decoded
    if _DISGUISED_DOTS.search(path):
        raise invalid
    return url


def _steps(url: str) -> list[str]:
    if url.startswith("s3:"):
        return url.split("/")
    return [unquote(step) for step in url.partition("?")[0].split("/")]


def _resolved_inside(path: Path, roots: Sequence[str]) -> Path | None:
    try:
        text = os.path.realpath(path)
        # At a loop of links, `realpath` leaves the rest of the path unresolved.
        if text != str(path) and text != os.path.realpath(text):
            return None
    except (OSError, ValueError):
        return None
    real = Path(text)
    return real if any(real.is_relative_to(root) for root in roots if not is_url(root)) else None


def _outside(name: str) -> ForbiddenError:
    return ForbiddenError(f"{name} is outside the folders and URLs in SKEWBOX_INPUT_ROOTS")


def resolve_requested(text: str, roots: Sequence[str]) -> Address:
    """Finds what a request named inside `roots`. A relative path is looked for in each folder."""
    if not roots:
        raise ForbiddenError(
            "this server takes no paths or URLs; upload the image, or set SKEWBOX_INPUT_ROOTS"
        )
    address: Address = text
    if not is_url(text):
        paths = [Path(root, text) for root in roots if not is_url(root)]
        if not paths:
            raise _outside(shown(text))
        inside = [path for path in paths if _resolved_inside(path, roots)] or paths
        address = next((path for path in inside if os.path.exists(path)), inside[0])  # noqa: PTH110
    address = confine(address, roots, shown(text))
    if isinstance(address, Path) and not os.path.exists(address):  # noqa: PTH110
        raise MissingError(f"{shown(text)} does not exist")
    return address
