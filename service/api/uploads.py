"""Streams a request's files to disk. Starlette's own form parser would spool without a limit."""

import asyncio
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import parse_qsl

from anyio import to_thread
from fastapi import HTTPException, Request
from filelock import FileLock, Timeout
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header

from skewbox.service.api.multipart import HOW_TO_SEND, MultipartForm, UploadParts
from skewbox.service.core.errors import TooLargeError
from skewbox.service.core.limits import QuotaShare, naming_a_full_disk
from skewbox.service.core.settings import Settings
from skewbox.service.io.sources import Source

_BYTES_A_WRITE = 1 << 20
# An upload that brings less than this in SKEWBOX_MAX_STALL_SECONDS has stalled.
_PROGRESS_BYTES = 16 << 10


@dataclass(frozen=True)
class Upload:
    # Each is named as its sender named it, which is text for display only.
    sources: list[Source]
    aoi: str | None


@contextmanager
def upload_folder(data_dir: Path) -> Iterator[Path]:
    """A folder for this server alone. Those that crashed servers left behind are removed."""
    root = data_dir / "uploads"
    root.mkdir(parents=True, exist_ok=True)
    with FileLock(root / "starting.lock"):
        for other in (path for path in root.iterdir() if path.is_dir()):
            with suppress(Timeout):
                with FileLock(other / "owner.lock", blocking=False):
                    pass
                shutil.rmtree(other, ignore_errors=True)
        folder = Path(tempfile.mkdtemp(dir=root))
        owner = FileLock(folder / "owner.lock", thread_local=False)
        owner.acquire()
    try:
        yield folder
    finally:
        owner.release()
        shutil.rmtree(folder, ignore_errors=True)


async def receive(
    request: Request, folder: Path, settings: Settings, share: QuotaShare, *, max_images: int
) -> Upload:
    """Stores images and sidecars in `folder`. With `max_images=0`, takes only `aoi`."""
    length = int(request.headers.get("content-length", 0))
    _check_size(length, settings)
    share.check(length)
    media_type, parameters = parse_options_header(request.headers.get("content-type"))
    try:
        with naming_a_full_disk(), closing(UploadParts(folder, max_images)) as parts:
            if media_type.lower() == b"multipart/form-data":
                form = MultipartForm(parameters.get(b"boundary"), parts.begin)
                await _pump(request, form.write, settings, share)
                form.finish()
            elif max_images:
                write = parts.begin("image", None)
                await _pump(request, lambda data: write(memoryview(data)), settings, share)
            else:
                await _pump(request, lambda data: parts.add_aoi(memoryview(data)), settings, share)
                fields = parse_qsl(parts.aoi.decode(errors="replace"), keep_blank_values=True)
                if [name for name, _ in fields] not in ([], ["aoi"]):
                    raise HTTPException(422, "with url, the body may hold only the form field aoi")
                parts.aoi[:] = dict(fields).get("aoi", "").encode()
            sources = await to_thread.run_sync(parts.sources, settings.limits)
    except FormParserError as error:
        raise HTTPException(422, f"the form is malformed: {error}") from None
    if max_images and not sources:
        raise HTTPException(422, f"the request has no image; {HOW_TO_SEND}")
    return Upload(sources, parts.aoi.decode("utf-8-sig", errors="replace").strip() or None)


async def _pump(
    request: Request, write: Callable[[bytes], object], settings: Settings, share: QuotaShare
) -> None:
    chunks, clock = request.stream(), asyncio.get_running_loop().time
    deadline = clock() + settings.max_request_seconds
    received, finished = 0, False
    while not finished:
        batch, size = [], 0
        while not finished and size < _BYTES_A_WRITE:
            enough = size + _PROGRESS_BYTES
            try:
                async with asyncio.timeout_at(min(clock() + settings.max_stall_seconds, deadline)):
                    while not finished and size < enough:
                        batch.append(chunk := await anext(chunks, b""))
                        size, finished = size + len(chunk), not chunk
            except TimeoutError:
                limit = "REQUEST" if clock() >= deadline else "STALL"
                detail = f"the upload is too slow for SKEWBOX_MAX_{limit}_SECONDS; send it again"
                raise HTTPException(408, detail, {"Connection": "close"}) from None
            _check_size(received + size, settings)
        received += size
        share.reserve(size)
        await to_thread.run_sync(write, b"".join(batch))


def _check_size(size: int, settings: Settings) -> None:
    if size > settings.max_upload_bytes:
        raise TooLargeError(
            f"the upload is over the limit of {settings.max_upload_bytes:,} bytes; name the file "
            "by path or URL in /jobs, or raise SKEWBOX_MAX_UPLOAD_BYTES"
        )
