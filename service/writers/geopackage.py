"""Our layer in a GeoPackage that holds others too."""

import sqlite3
import tempfile
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path

LAYER = "detections"


def layers(path: Path) -> set[str]:
    """Lists a GeoPackage's vector and raster layers. Any other file has none."""
    if path.suffix.lower() != ".gpkg":
        return set()
    try:
        with closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True)) as file:
            return {
                name.lower() for (name,) in file.execute("SELECT table_name FROM gpkg_contents")
            }
    except sqlite3.DatabaseError:
        return set()


def replace_layer(pieces: Iterable[bytes], target: Path) -> None:
    """Puts a new GeoPackage's layer into `target`, in one transaction."""
    import pyogrio

    with tempfile.TemporaryDirectory() as folder:
        new, copy = Path(folder, "new.gpkg"), Path(folder, "copy.gpkg")
        with new.open("wb") as file:
            file.writelines(pieces)
        # pyogrio deletes a file that it cannot open, so it is given a copy.
        _back_up(target, copy)
        info, rows = pyogrio.read_arrow(new)
        pyogrio.write_arrow(
            rows,
            copy,
            layer=LAYER,
            driver="GPKG",
            geometry_name=info["geometry_name"],
            geometry_type=info["geometry_type"],
            crs=info["crs"],
            layer_metadata=pyogrio.read_info(new)["layer_metadata"],
        )
        if not layers(target) <= layers(copy):
            raise OSError("its other layers could not be kept")
        _back_up(copy, target)


def _back_up(source: Path, target: Path) -> None:
    """Copies through SQLite, which heeds the locks and journal of a GIS that has the file open."""
    with closing(sqlite3.connect(source)) as old, closing(sqlite3.connect(target)) as new:
        old.backup(new)
