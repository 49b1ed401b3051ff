"""Parses a multipart body as it arrives, into images, their sidecars and the area of interest."""

import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from fastapi import HTTPException
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from skewbox.service.core.addresses import printable
from skewbox.service.core.errors import TooLargeError
from skewbox.service.core.limits import Limits
from skewbox.service.io.files import split_sidecar
from skewbox.service.io.sources import Source

_MAX_PART_HEADER_BYTES = 16 << 10

Write = Callable[[memoryview], object]
# Told a part's field and file name, it says where the part's bytes go.
OnPart = Callable[[str, str | None], Write]

MAX_AOI_BYTES = 8 << 20
HOW_TO_SEND = "send it with curl -F image=@FILE or curl --data-binary @FILE, or name it with url"
_PARTS_AN_IMAGE = 10


class MultipartForm:
    def __init__(self, boundary: bytes | None, on_part: OnPart) -> None:
        if not boundary:
            raise FormParserError("its Content-Type has no boundary")
        self._complete, self._on_part, self._headers = False, on_part, bytearray()
        self._write: Write = len
        self.write = MultipartParser(
            boundary,
            {
                "on_header_field": self._on_header,
                "on_header_value": self._on_header,
                "on_header_end": lambda: self._headers.extend(b"\n"),
                "on_headers_finished": self._on_headers_finished,
                "on_part_data": self._on_data,
                "on_end": self._on_end,
            },
        ).write

    def finish(self) -> None:
        if not self._complete:
            raise FormParserError("it has no closing boundary")

    def _on_header(self, data: bytes, start: int, end: int) -> None:
        self._headers += data[start:end]
        if len(self._headers) > _MAX_PART_HEADER_BYTES:
            raise FormParserError("a part's headers are too long")

    def _on_headers_finished(self) -> None:
        # Each line is a header's name run together with its value.
        lines = bytes(self._headers).splitlines()
        self._headers.clear()
        disposition = next(
            (line for line in lines if line.lower().startswith(b"content-disposition")), b""
        )
        try:
            options = parse_options_header(disposition)[1]
        except (ValueError, TypeError):
            raise FormParserError("a part's Content-Disposition cannot be read") from None
        field, name = options.get(b"name", b""), options.get(b"filename")
        self._write = self._on_part(
            field.decode(errors="replace"), None if name is None else name.decode(errors="replace")
        )

    def _on_data(self, data: bytes, start: int, end: int) -> None:
        self._write(memoryview(data)[start:end])

    def _on_end(self) -> None:
        self._complete = True


class UploadParts:
    def __init__(self, folder: Path, max_images: int) -> None:
        self._folder, self._max_images = folder, max_images
        self._images: list[tuple[Path, str]] = []
        self._sidecars: list[tuple[Path, str, str, str]] = []
        self._count, self._has_aoi = 0, False
        self._file: BinaryIO | None = None
        self.aoi = bytearray()

    def begin(self, field: str, file_name: str | None) -> Write:
        self.close()
        self._count += 1
        if self._count > _PARTS_AN_IMAGE * (self._max_images + 1):
            raise TooLargeError("the form has too many parts")
        name = printable(re.split(r"[/\\]", file_name or "")[-1][-255:])
        if field == "aoi":
            if self._has_aoi:
                raise HTTPException(422, "the form has more than one aoi; join their polygons")
            self._has_aoi = True
            return self.add_aoi
        if file_name == "" and field != "image":
            # A browser sends this for a file input that was left empty.
            return len
        if not self._max_images:
            raise HTTPException(422, "with url, the body may hold only the form field aoi")
        if sidecar := split_sidecar(name):
            path = self._folder / f"sidecar-{self._count}"
            self._sidecars.append((path, name, *sidecar))
        elif field == "image":
            self._check_room_for(name)
            path = self._folder / str(len(self._images)) / "upload"
            path.parent.mkdir()
            self._images.append((path, name or "the upload"))
        else:
            raise HTTPException(
                422,
                f"{printable(field)!r} is not a known form field; send image, aoi, and sidecars "
                "named after their image, such as scene.pgw. Options go in the URL",
            )
        self._file = path.open("wb")
        return self._file.write

    def add_aoi(self, data: memoryview) -> None:
        self.aoi += data
        if len(self.aoi) > MAX_AOI_BYTES:
            raise TooLargeError(f"aoi is over {MAX_AOI_BYTES >> 20} MiB; simplify its polygons")

    def close(self) -> None:
        if self._file is not None:
            self._file.close()

    def sources(self, limits: Limits) -> list[Source]:
        """Moves each sidecar to its image."""
        self.close()
        if len(self._images) == 1 and not self._images[0][0].stat().st_size:
            raise HTTPException(422, f"the request has no image, or an empty one; {HOW_TO_SEND}")
        owners = defaultdict(set)
        for path, name in self._images:
            for key in (name, name.rpartition(".")[0]):
                owners[key.lower()].add(path)
        sidecars: dict[Path, dict[str, str]] = defaultdict(dict)
        for path, name, key, kind in self._sidecars:
            if len(owners[key]) != 1:
                raise HTTPException(
                    422,
                    f"{name} matches {len(owners[key]) or 'none'} of the images; give a sidecar "
                    "the name of one image, as in scene.png and scene.pgw",
                )
            (image,) = owners[key]
            if other := sidecars[image].get(kind):
                raise HTTPException(422, f"{other} and {name} are of one kind; send only one")
            sidecars[image][kind] = name
            path.rename(f"{image}{kind}")
        return [
            Source(
                path,
                name,
                kind="upload",
                sidecars=tuple(sidecars[path].items()),
                limits=limits,
                scratch=self._folder,
            )
            for path, name in self._images
        ]

    def _check_room_for(self, name: str) -> None:
        if len(self._images) == self._max_images == 1:
            raise HTTPException(
                422,
                f"the form has more than one image ({name or 'the second'} is not a known kind of "
                "sidecar); send several to /jobs",
            )
        if len(self._images) == self._max_images:
            raise TooLargeError(
                f"the form has over {self._max_images:,} images; send fewer at once"
            )
