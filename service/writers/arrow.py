"""The formats that are written from Arrow batches: GeoPackage and GeoParquet 1.1."""

import struct
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyproj
from pyarrow.parquet import ParquetWriter
from pydantic_core import to_json

from skewbox.service.geo.georeferencing import PIXEL_CRS
from skewbox.service.writers.geopackage import LAYER
from skewbox.service.writers.table import NUMBERS, Outlines, Table, spooled

GEOMETRY = "geometry"
# Little-endian, a polygon, one ring, five points.
_WKB_HEAD = np.frombuffer(struct.pack("<BIII", 1, 3, 1, 5), np.uint8)

# GDAL writes this as the standard's own system for flat coordinates with no place, number -1.
_NO_PLACE = 'LOCAL_CS["Undefined Cartesian SRS"]'

_ROWS_A_GROUP = 65_536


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


def write_gpkg(table: Table) -> Iterator[bytes]:
    return spooled(table, _save_gpkg, ".gpkg")


def _save_gpkg(table: Table, path: Path) -> None:
    # It loads a GDAL of its own.
    import pyogrio

    # A layer declares its geometry type first, and that is known only after the last row.
    batches, staged = Batches(table), str(path.with_suffix(".arrows"))
    with pa.ipc.new_stream(staged, batches.schema) as writer:
        for batch in batches:
            writer.write_batch(batch)
    with pa.OSFile(staged) as file:
        pyogrio.write_arrow(
            pa.ipc.open_stream(file),
            path,
            layer=LAYER,
            driver="GPKG",
            geometry_name=GEOMETRY,
            geometry_type="Unknown" if "MultiPolygon" in batches.geometry_types else "Polygon",
            crs=_NO_PLACE if table.crs == PIXEL_CRS else table.crs,
            layer_metadata={"skewbox": to_json(dict(table.metadata), inf_nan_mode="null").decode()},
            # Older GDAL warns of any later version.
            dataset_options={"VERSION": "1.2"},
        )


def write_parquet(table: Table) -> Iterator[bytes]:
    return spooled(table, _save_parquet, ".parquet")


def _save_parquet(table: Table, path: Path) -> None:
    batches = Batches(table)
    # Readers would take a stored Arrow schema's metadata instead of what is added at the end.
    with ParquetWriter(
        path, batches.schema, store_schema=False, use_dictionary=["image", "class"]
    ) as writer:
        for group in _row_groups(batches):
            writer.write_table(pa.Table.from_batches(group))
        column = {
            "encoding": "WKB",
            "geometry_types": sorted(batches.geometry_types),
            "orientation": "counterclockwise",
            # Null says that there is none. Leaving it out would say WGS 84.
            "crs": None if table.crs == PIXEL_CRS else pyproj.CRS(table.crs).to_json_dict(),
        }
        geo = {"version": "1.1.0", "primary_column": GEOMETRY, "columns": {GEOMETRY: column}}
        writer.add_key_value_metadata(
            {"geo": to_json(geo), "skewbox": to_json(dict(table.metadata), inf_nan_mode="null")}
        )


def _row_groups(batches: Iterable[pa.RecordBatch]) -> Iterator[list[pa.RecordBatch]]:
    """Gathers batches into groups, since one for each small image would be slow to read."""
    group, rows = [], 0
    for batch in batches:
        group.append(batch)
        rows += len(batch)
        # Each batch also costs some kilobytes of its own.
        if rows >= _ROWS_A_GROUP or len(group) >= 2048:
            yield group
            group, rows = [], 0
    if group:
        yield group
