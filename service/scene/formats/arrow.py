"""Rows as Arrow batches with WKB geometry, for GeoParquet and GeoPackage."""

import struct
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from skewbox.service.scene.formats.outlines import Outlines
from skewbox.service.scene.formats.table import NUMBERS, Table

GEOMETRY = "geometry"
# Little-endian, a polygon, one ring, five points.
_WKB_HEAD = np.frombuffer(struct.pack("<BIII", 1, 3, 1, 5), np.uint8)


class Batches:
    def __init__(self, table: Table) -> None:
        self._table = table
        self.schema = pa.schema(
            {
                "id": pa.int64(),
                **({"image": pa.string()} if table.named else {}),
                "class": pa.string(),
                **dict.fromkeys(NUMBERS, pa.float64()),
                GEOMETRY: pa.binary(),
            }
        )
        # Of the batches so far.
        self.geometry_types: set[str] = set()

    def __iter__(self) -> Iterator[pa.RecordBatch]:
        for rows in self._table.rows():
            count = len(rows.ids)
            columns = [
                np.arange(rows.ids.start, rows.ids.stop),
                *([pa.repeat(rows.image, count)] if self._table.named else []),
                pa.array(rows.classes).take(rows.labels),
                *(pa.array(values, mask=np.isnan(values)) for values in rows.numbers.T),
                self._wkb(rows.outlines) if rows.outlines else pa.nulls(count, pa.binary()),
            ]
            yield pa.record_batch(columns, schema=self.schema)

    def _wkb(self, outlines: Outlines) -> pa.Array:
        count = len(outlines.rings)
        points = np.ascontiguousarray(outlines.rings, "<f8").reshape(count, -1).view(np.uint8)
        packed = np.hstack([np.tile(_WKB_HEAD, (count, 1)), points])
        polygons = pa.Array.from_buffers(
            pa.binary(packed.shape[1]), count, [None, pa.py_buffer(packed)]
        ).cast(pa.binary())
        if len(outlines.split) < count:
            self.geometry_types.add("Polygon")
        if not outlines.split:
            return polygons
        self.geometry_types.add("MultiPolygon")
        geometries = polygons.to_pylist()
        for row, halves in outlines.split.items():
            geometries[row] = halves.wkb
        return pa.array(geometries, pa.binary())
