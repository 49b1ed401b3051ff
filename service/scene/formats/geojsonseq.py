"""RFC 8142 GeoJSON text sequences: a feature a line, each after a record separator."""

from collections.abc import Iterator

from skewbox.service.scene.formats.geojson import features
from skewbox.service.scene.formats.table import Table

_SEPARATOR = b"\x1e"
# GDAL refuses an empty file, and would count this as a feature if a separator made it a record.
_NOTHING = b'{"type":"FeatureCollection","features":[]}\n'


def write(table: Table) -> Iterator[bytes]:
    empty = True
    for rows in table.rows():
        empty = False
        yield features(rows, named=table.named, before=_SEPARATOR, after=b"\n")
    if empty:
        yield _NOTHING
