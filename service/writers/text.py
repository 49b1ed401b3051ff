"""The text formats: GeoJSON (RFC 7946), GeoJSON sequences (RFC 8142) and CSV (RFC 4180).

A template is filled in for many rows at once, which is several times faster than row by row.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic_core import to_json

from skewbox.service.geo.georeferencing import LONGITUDE_LATITUDE, PIXEL_CRS
from skewbox.service.writers.table import NUMBERS, Outlines, Rows, Table

Words = NDArray[np.object_]

_GEOJSON_POLYGON = b'{"type":"Polygon","coordinates":[[[%b,%b],[%b,%b],[%b,%b],[%b,%b],[%b,%b]]]}\n'
_PROPERTIES = b",".join(b'"%b":%%b' % name.encode() for name in ("class", *NUMBERS))

_SEPARATOR = b"\x1e"
# GDAL refuses an empty file, and would count this as a feature if a separator made it a record.
_NOTHING = b'{"type":"FeatureCollection","features":[]}\n'

_WKT_POLYGON = b'"POLYGON ((%b %b, %b %b, %b %b, %b %b, %b %b))"\n'
# A spreadsheet that expects semicolons or tabs starts a cell after each, despite the quotes.
_BEFORE_FORMULA = re.compile(r'(?:^|(?<=[;\t\r\n]))(?=[\s"]*[-=+@－＝＋＠])')


def words(numbers: NDArray[np.number], unknown: bytes = b"null") -> Words:
    """Each number in its shortest exact form, in an array of the same shape."""
    text = to_json(numbers.ravel().tolist(), inf_nan_mode="null")[1:-1]
    spelt = text.replace(b"null", unknown).split(b",")
    return np.fromiter(spelt, object, numbers.size).reshape(numbers.shape)


def pick(names: Sequence[bytes], labels: NDArray[np.integer]) -> Words:
    return np.array(names, object)[labels]


def literal(text: bytes) -> bytes:
    """Escapes users' text that becomes part of a template."""
    return text.replace(b"%", b"%%")


def fill(template: bytes, *columns: Words) -> bytes:
    """Repeats `template` for each row. Each column, (N,) or (N, k), fills its next `%b`s."""
    cells = np.column_stack(columns)
    return (template * len(cells)) % tuple(cells.ravel().tolist())


def write_geojson(table: Table) -> Iterator[bytes]:
    head: dict[str, Any] = {"type": "FeatureCollection", "metadata": dict(table.metadata)}
    if table.crs not in (LONGITUDE_LATITUDE, PIXEL_CRS):
        # RFC 7946 dropped this member, but it is how GDAL and QGIS learn of another system.
        name = f"urn:ogc:def:crs:{table.crs.replace(':', '::')}"
        head["crs"] = {"type": "name", "properties": {"name": name}}
    yield to_json(head, inf_nan_mode="null")[:-1] + b',"features":['
    for rows in table.rows():
        text = features(rows, named=table.named, before=b",")
        yield text if rows.ids.start else text[1:]
    yield b"]}\n"


def features(rows: Rows, *, named: bool, before: bytes, after: bytes = b"") -> bytes:
    image = b'"image":%b,' % literal(to_json(rows.image)) if named else b""
    template = b'{"type":"Feature","id":%b,"geometry":%b,"properties":{' + image + _PROPERTIES
    return fill(
        before + template + b"}}" + after,
        words(np.arange(rows.ids.start, rows.ids.stop)),
        _geojson_geometries(rows.outlines)
        if rows.outlines
        else np.full(len(rows.ids), b"null", object),
        pick([to_json(name) for name in rows.classes], rows.labels),
        words(rows.numbers),
    )


def _geojson_geometries(outlines: Outlines) -> Words:
    points = words(outlines.rings[:, :4].reshape(-1, 8))
    geometries = np.array(fill(_GEOJSON_POLYGON, points, points[:, :2]).splitlines(), object)
    for row, halves in outlines.split.items():
        geometries[row] = to_json(halves.__geo_interface__)
    return geometries


def write_geojsonseq(table: Table) -> Iterator[bytes]:
    empty = True
    for rows in table.rows():
        empty = False
        yield features(rows, named=table.named, before=_SEPARATOR, after=b"\n")
    if empty:
        yield _NOTHING


def write_csv(table: Table) -> Iterator[bytes]:
    yield ",".join(["id", *["image"] * table.named, "class", *NUMBERS, "WKT"]).encode() + b"\r\n"
    for rows in table.rows():
        image = [literal(_quote(rows.image))] * table.named
        yield fill(
            b",".join([b"%b", *image, *[b"%b"] * (len(NUMBERS) + 2)]) + b"\r\n",
            words(np.arange(rows.ids.start, rows.ids.stop)),
            pick([_quote(name) for name in rows.classes], rows.labels),
            words(rows.numbers, unknown=b""),
            _wkt_geometries(rows.outlines)
            if rows.outlines
            else np.full(len(rows.ids), b"", object),
        )


def _quote(text: str) -> bytes:
    """An apostrophe keeps a spreadsheet from running a name as a formula."""
    return b'"%b"' % _BEFORE_FORMULA.sub("'", text).replace('"', '""').encode()


def _wkt_geometries(outlines: Outlines) -> Words:
    points = words(outlines.rings[:, :4].reshape(-1, 8))
    geometries = np.array(fill(_WKT_POLYGON, points, points[:, :2]).splitlines(), object)
    for row, halves in outlines.split.items():
        geometries[row] = b'"%b"' % halves.wkt.encode()
    return geometries
