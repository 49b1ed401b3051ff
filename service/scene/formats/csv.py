"""RFC 4180 CSV, with the geometry in the column that GDAL looks for."""

import re
from collections.abc import Iterator

import numpy as np

from skewbox.service.scene.formats.outlines import Outlines
from skewbox.service.scene.formats.table import NUMBERS, Table
from skewbox.service.scene.formats.text import Words, fill, literal, pick, words

_POLYGON = b'"POLYGON ((%b %b, %b %b, %b %b, %b %b, %b %b))"\n'
# A spreadsheet that expects semicolons or tabs starts a cell after each, despite the quotes.
_BEFORE_FORMULA = re.compile(r'(?:^|(?<=[;\t\r\n]))(?=[\s"]*[-=+@－＝＋＠])')


def write(table: Table) -> Iterator[bytes]:
    yield ",".join(["id", *["image"] * table.named, "class", *NUMBERS, "WKT"]).encode() + b"\r\n"
    for rows in table.rows():
        image = [literal(_quote(rows.image))] * table.named
        yield fill(
            b",".join([b"%b", *image, *[b"%b"] * (len(NUMBERS) + 2)]) + b"\r\n",
            words(np.arange(rows.ids.start, rows.ids.stop)),
            pick([_quote(name) for name in rows.classes], rows.labels),
            words(rows.numbers, unknown=b""),
            _geometries(rows.outlines) if rows.outlines else np.full(len(rows.ids), b"", object),
        )


def _quote(text: str) -> bytes:
    """An apostrophe keeps a spreadsheet from running a name as a formula."""
    return b'"%b"' % _BEFORE_FORMULA.sub("'", text).replace('"', '""').encode()


def _geometries(outlines: Outlines) -> Words:
    points = words(outlines.rings[:, :4].reshape(-1, 8))
    geometries = np.array(fill(_POLYGON, points, points[:, :2]).splitlines(), object)
    for row, halves in outlines.split.items():
        geometries[row] = b'"%b"' % halves.wkt.encode()
    return geometries
