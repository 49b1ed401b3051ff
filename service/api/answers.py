"""What /detect and /jobs share: the query, the choice of model, and a response in any format."""

import json
from collections.abc import AsyncIterator, Callable, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any
from urllib.parse import quote

import anyio
from anyio import to_thread
from fastapi import HTTPException
from fastapi.responses import Response, StreamingResponse
from pydantic import Field
from starlette.types import Message, Receive, Scope, Send

from skewbox.service.api import problems
from skewbox.service.scene.batcher import Batcher
from skewbox.service.scene.errors import OptionError
from skewbox.service.scene.options import DetectOptions
from skewbox.service.scene.plan import check_options
from skewbox.service.scene.sources.supervision import naming_a_full_disk

PROBLEMS: dict[int | str, dict[str, Any]] = {
    status: {"description": text} for status, text in problems.DESCRIPTIONS.items()
}
# Proxies refuse a response whose headers pass 4 KiB or so.
_MAX_WARNINGS_BYTES = 3000
# A client that reads nothing for this long is dropped.
_MAX_SEND_SECONDS = 300
_BYTES_A_SEND = 256 << 10


class SearchQuery(DetectOptions):
    model: str | None = Field(None, description="One of the served models. Default: the first")

    def options(self, aoi: str | None = None) -> DetectOptions:
        """The options alone, with the form's `aoi` if it had one."""
        values = self.model_dump(include=set(DetectOptions.model_fields), exclude_none=True)
        if aoi is not None:
            if self.aoi is not None:
                raise OptionError("aoi is in both the query and the form; send it once")
            values["aoi"] = aoi
        return DetectOptions.parse(**values)


def choose_batcher(query: SearchQuery, batchers: Mapping[str, Batcher]) -> Batcher:
    """Also refuses the options that can be refused before the body is read."""
    batcher = batchers.get(query.model or next(iter(batchers)))
    if batcher is None:
        raise HTTPException(404, f"model: {query.model!r} is not served; use {', '.join(batchers)}")
    check_options(query, batcher.runtime.card)
    return batcher


def file_headers(media_type: str, file_name: str, warnings: Sequence[str] | None) -> dict[str, str]:
    """`warnings` is None for a format that holds them itself."""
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
    """Enough to repay the change of thread. Anything less is the end."""
    gathered, size = [], 0
    while size < _BYTES_A_SEND and (chunk := next(chunks, None)) is not None:
        gathered.append(chunk)
        size += len(chunk)
    return b"".join(gathered)
