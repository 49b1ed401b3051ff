"""GeoPackage, with one layer and its spatial index."""

from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyogrio
from pydantic_core import to_json

from skewbox.service.scene.features import PIXEL_CRS
from skewbox.service.scene.formats.arrow import GEOMETRY, Batches
from skewbox.service.scene.formats.spool import spooled
from skewbox.service.scene.formats.table import Table

# GDAL writes this as the standard's own system for flat coordinates with no place, number -1.
_NO_PLACE = 'LOCAL_CS["Undefined Cartesian SRS"]'


def write(table: Table) -> Iterator[bytes]:
    return spooled(table, _save, ".gpkg")


def _save(table: Table, path: Path) -> None:
    # A layer declares its geometry type first, and that is known only after the last row.
    batches, staged = Batches(table), str(path.with_suffix(".arrows"))
    with pa.ipc.new_stream(staged, batches.schema) as writer:
        for batch in batches:
            writer.write_batch(batch)
    with pa.OSFile(staged) as file:
        pyogrio.write_arrow(
            pa.ipc.open_stream(file),
            path,
            layer="detections",
            driver="GPKG",
            geometry_name=GEOMETRY,
            geometry_type="Unknown" if "MultiPolygon" in batches.geometry_types else "Polygon",
            crs=_NO_PLACE if table.crs == PIXEL_CRS else table.crs,
            layer_metadata={"skewbox": to_json(dict(table.metadata), inf_nan_mode="null").decode()},
            # Older GDAL warns of any later version.
            dataset_options={"VERSION": "1.2"},
        )
