"""A multipart body, part by part as it arrives."""

from collections.abc import Callable

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

_MAX_PART_HEADER_BYTES = 16 << 10

Write = Callable[[memoryview], object]
# Told a part's field and file name, it says where the part's bytes go.
OnPart = Callable[[str, str | None], Write]


class Form:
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
