"""RFC 7946 GeoJSON."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from pydantic_core import to_json

from skewbox.service.scene.features import PIXEL_CRS
from skewbox.service.scene.formats.outlines import Outlines
from skewbox.service.scene.formats.table import NUMBERS, Rows, Table
from skewbox.service.scene.formats.text import Words, fill, literal, pick, words
from skewbox.service.scene.location import LONGITUDE_LATITUDE

_POLYGON = b'{"type":"Polygon","coordinates":[[[%b,%b],[%b,%b],[%b,%b],[%b,%b],[%b,%b]]]}\n'
_PROPERTIES = b",".join(b'"%b":%%b' % name.encode() for name in ("class", *NUMBERS))


def write(table: Table) -> Iterator[bytes]:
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
        _geometries(rows.outlines) if rows.outlines else np.full(len(rows.ids), b"null", object),
        pick([to_json(name) for name in rows.classes], rows.labels),
        words(rows.numbers),
    )


def _geometries(outlines: Outlines) -> Words:
    points = words(outlines.rings[:, :4].reshape(-1, 8))
    geometries = np.array(fill(_POLYGON, points, points[:, :2]).splitlines(), object)
    for row, halves in outlines.split.items():
        geometries[row] = to_json(halves.__geo_interface__)
    return geometries
