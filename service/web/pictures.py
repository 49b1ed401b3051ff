"""The page's calls for an input's picture."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import lru_cache, partial
from typing import Any

from anyio import CapacityLimiter, to_thread
from fastapi import APIRouter, FastAPI, HTTPException, Request, Response

from skewbox.service.jobs.errors import ConflictError, UnknownJobError
from skewbox.service.jobs.store import Store
from skewbox.service.scene.pyramid import SIDE
from skewbox.service.web.picture import Picture, find_picture
from skewbox.service.web.rendering import Builder, Reader

# A tile never changes, but no cache may give it to someone with another key.
_KEPT = {"Cache-Control": "private, max-age=86400, immutable", "Vary": "Authorization"}


def pictures_router(store: Store) -> APIRouter:
    builder, reader = Builder(), Reader()
    # Apart from the threads that other requests share.
    opening = partial(to_thread.run_sync, limiter=CapacityLimiter(4))

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        yield
        reader.release()

    router = APIRouter(prefix="/jobs/{id}/inputs/{index}", lifespan=lifespan)

    @lru_cache(maxsize=64)
    def known(job: str, index: int) -> Picture:
        return find_picture(store, job, index)

    @contextmanager
    def while_stored(job: str) -> Iterator[None]:
        try:
            yield
        finally:
            if not store.exists(job):
                raise UnknownJobError("there is no such job; it may have been deleted")

    @router.get("/picture")
    async def prepare(id: str, index: int) -> dict[str, Any]:
        """Ask again until it is `ready`: the work goes on only for as long as somebody asks."""
        with while_stored(id):
            picture = await opening(find_picture, store, id, index)
            pyramid = picture.pyramid
            share = 1 if pyramid.is_built else await builder.advance(picture)
            return {
                "ready": pyramid.is_built,
                "progress": int(100 * share),
                "levels": pyramid.levels,
                "tile_side": SIDE,
            }

    @router.get("/tiles/{level}/{column}/{row}")
    async def tile(
        id: str, index: int, level: int, column: int, row: int, request: Request
    ) -> Response:
        with while_stored(id):
            picture, place = await opening(known, id, index), (level, column, row)
            pyramid = picture.pyramid
            if not pyramid.has(place):
                raise HTTPException(404, "the picture has no such tile")
            if level < pyramid.first_stored:
                data = await reader.read(picture, place, request)
            elif pyramid.is_built:
                data = await opening(pyramid.stored, place)
            else:
                raise ConflictError("the picture is not ready; ask for its /picture until it is")
            return Response(data, headers=_KEPT, media_type="image/jpeg")

    return router
