"""GeoParquet 1.1."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import pyarrow as pa
import pyproj
from pyarrow.parquet import ParquetWriter
from pydantic_core import to_json

from skewbox.service.scene.features import PIXEL_CRS
from skewbox.service.scene.formats.arrow import GEOMETRY, Batches
from skewbox.service.scene.formats.spool import spooled
from skewbox.service.scene.formats.table import Table

_ROWS_A_GROUP = 65_536


def write(table: Table) -> Iterator[bytes]:
    return spooled(table, _save, ".parquet")


def _save(table: Table, path: Path) -> None:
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
    """A group for each small image would make the file slow to read."""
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
