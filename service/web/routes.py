"""Serves the web page, and the API's own documentation."""

from collections.abc import Sequence
from pathlib import Path

from fastapi import FastAPI, Request, Response, params
from starlette.staticfiles import StaticFiles

from skewbox.service.jobs.runner import Runner
from skewbox.service.settings import Settings
from skewbox.service.web.objects import objects_router
from skewbox.service.web.pictures import pictures_router

_HEADERS = {
    # Swagger UI's style sheet holds its icons as data.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self' data:; connect-src 'self'; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    # Asked for again each time, so that an upgrade never mixes old files with new.
    "Cache-Control": "no-cache",
}


def add_page(
    app: FastAPI, settings: Settings, runner: Runner, guarded: Sequence[params.Depends]
) -> None:
    """The files hold nothing of the user's, so only the calls that they make need the key."""
    files = StaticFiles(directory=Path(__file__).with_name("static"))

    @app.get("/static/{name:path}", include_in_schema=False)
    async def static(name: str, request: Request) -> Response:
        response = await files.get_response(name.lstrip("/"), request.scope)
        response.headers.update(_HEADERS)
        return response

    @app.get("/", include_in_schema=False)
    async def page(request: Request) -> Response:
        return await static("index.html", request)

    @app.get("/docs", include_in_schema=False)
    async def docs(request: Request) -> Response:
        return await static("docs.html", request)

    for router in (objects_router(runner), pictures_router(runner.store)):
        app.include_router(router, dependencies=guarded, include_in_schema=False)
