"""RFC 8142 GeoJSON text sequences: a feature a line, each after a record separator."""

from collections.abc import Iterator

from skewbox.service.scene.formats.geojson import features
from skewbox.service.scene.formats.table import Table

_SEPARATOR = b"\x1e"


def write(table: Table) -> Iterator[bytes]:
    for rows in table.rows():
        yield features(rows, named=table.named, before=_SEPARATOR, after=b"\n")
