"""Streams a request's image to disk. Starlette's own form parser would spool it without a limit."""

import errno
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from fastapi import HTTPException, Request
from filelock import FileLock, Timeout
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from skewbox.service.scene.errors import TooLargeError

_FIELD = "image"
_MAX_PART_HEADER_BYTES = 16 << 10
_HOW_TO_SEND = "send it with curl -F image=@FILE, or curl --data-binary @FILE"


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


async def receive_image(request: Request, path: Path, max_bytes: int) -> None:
    too_large = TooLargeError(
        f"the upload is over the limit of {max_bytes:,} bytes; raise SKEWBOX_MAX_UPLOAD_BYTES, or "
        "use 'skewbox detect'"
    )
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise too_large
    media_type, parameters = parse_options_header(request.headers.get("content-type"))
    try:
        with path.open("wb") as file:
            form = (
                _Form(file, parameters.get(b"boundary"))
                if media_type.lower() == b"multipart/form-data"
                else None
            )
            write: Callable[[bytes], int] = form.parser.write if form else file.write
            received = 0
            async for chunk in request.stream():
                received += len(chunk)
                if received > max_bytes:
                    raise too_large
                write(chunk)
            if form and not form.complete:
                raise FormParserError("it has no closing boundary")
    except FormParserError as error:
        raise HTTPException(422, f"the form is malformed: {error}") from None
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise HTTPException(503, "the server's disk is full", {"Retry-After": "30"}) from None
    if not path.stat().st_size:
        raise HTTPException(422, f"the request has no image, or an empty one; {_HOW_TO_SEND}")


class _Form:
    """Writes the one `image` part of a multipart body to a file, and refuses any other part."""

    def __init__(self, file: BinaryIO, boundary: bytes | None) -> None:
        if not boundary:
            raise FormParserError("its Content-Type has no boundary")
        self.complete = False
        self._file, self._headers, self._has_image = file, bytearray(), False
        self.parser = MultipartParser(
            boundary,
            {
                "on_header_field": self._on_header,
                "on_header_value": self._on_header,
                "on_header_end": lambda: self._headers.extend(b"\n"),
                "on_headers_finished": self._on_part,
                "on_part_data": self._on_data,
                "on_end": self._on_end,
            },
        )

    def _on_header(self, data: bytes, start: int, end: int) -> None:
        self._headers += data[start:end]
        if len(self._headers) > _MAX_PART_HEADER_BYTES:
            raise FormParserError("a part's headers are too long")

    def _on_part(self) -> None:
        # Each line is a header's name run together with its value.
        lines = bytes(self._headers).splitlines()
        disposition = next(
            (line for line in lines if line.lower().startswith(b"content-disposition")), b""
        )
        name = parse_options_header(disposition)[1].get(b"name", b"").decode(errors="replace")
        if name != _FIELD:
            raise HTTPException(
                422,
                f"{name!r} is not a known form field; send only '{_FIELD}'. Options go in the URL",
            )
        if self._has_image:
            raise HTTPException(
                422, "the form has more than one image; send each in its own request"
            )
        self._has_image = True
        self._headers.clear()

    def _on_data(self, data: bytes, start: int, end: int) -> None:
        self._file.write(memoryview(data)[start:end])

    def _on_end(self) -> None:
        self.complete = True
