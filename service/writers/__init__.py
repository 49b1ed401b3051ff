"""The output formats. Each one's module, and the library behind it, is imported on first use."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from importlib import import_module
from itertools import chain
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any

from skewbox.service.core.errors import OptionError

if TYPE_CHECKING:
    from skewbox.service.inference.results import SceneResult

_PIXELS = ("pixel",)
# What a reader assumes of a file that names no system.
_IMPLIED = ("EPSG:4326", *_PIXELS)


@dataclass(frozen=True)
class Format:
    # The module here, and its function that takes a `Table` and yields bytes.
    writer: str
    media_type: str
    suffix: str
    holds_metadata: bool = False
    # The only systems that it can be written in. None is any.
    systems: tuple[str, ...] | None = None
    # Whether `write_results` gives a ZIP archive, as one file cannot hold several images.
    zips_jobs: bool = False

    @property
    def job_media_type(self) -> str:
        return "application/zip" if self.zips_jobs else self.media_type

    @property
    def job_suffix(self) -> str:
        return ".zip" if self.zips_jobs else self.suffix


FORMATS = {
    "geojson": Format(
        "text.write_geojson", "application/geo+json", ".geojson", holds_metadata=True
    ),
    "geojsonseq": Format(
        "text.write_geojsonseq", "application/geo+json-seq", ".geojsons", systems=_IMPLIED
    ),
    "gpkg": Format(
        "arrow.write_gpkg", "application/geopackage+sqlite3", ".gpkg", holds_metadata=True
    ),
    "parquet": Format(
        "arrow.write_parquet", "application/vnd.apache.parquet", ".parquet", holds_metadata=True
    ),
    "csv": Format("text.write_csv", "text/csv; charset=utf-8", ".csv", systems=_IMPLIED),
    "dota": Format(
        "dota.write_dota", "text/plain; charset=utf-8", ".txt", systems=_PIXELS, zips_jobs=True
    ),
}
_BY_SUFFIX = {
    **{known.suffix: name for name, known in FORMATS.items()},
    ".json": "geojson",
    ".geojsonseq": "geojsonseq",
    ".geoparquet": "parquet",
}


def format_of(path: str | PurePath) -> str | None:
    """The format that a file name's suffix stands for, if any."""
    return _BY_SUFFIX.get(PurePath(path).suffix.lower())


def check_format(name: str, crs: str | None) -> None:
    """Refuses a `crs`, as the user asked for it, that the format cannot record."""
    if name not in FORMATS:
        raise OptionError(f"format: {name!r} is not one of {', '.join(FORMATS)}")
    systems = FORMATS[name].systems
    if crs is not None and systems is not None and crs not in systems:
        able = ", ".join(other for other, known in FORMATS.items() if known.systems is None)
        raise OptionError(
            f"crs: {name} cannot record {crs}, only {' or '.join(systems)}; "
            f"leave crs out, or use one of the formats {able}"
        )


def write_result(result: "SceneResult", name: str, scratch: Path | None = None) -> Iterator[bytes]:
    """One image's file, in pieces. Temporary files go in `scratch`, until the iterator closes."""
    metadata = result.metadata
    return _write([("", result)], name, metadata.crs, metadata.model_dump(), scratch, named=False)


def write_results(
    results: Iterable[tuple[str, "SceneResult"]],
    name: str,
    *,
    crs: str | None,
    metadata: Mapping[str, Any],
    scratch: Path | None = None,
) -> Iterator[bytes]:
    """One file for several named images, which are taken one at a time.

    `crs` is the file's: that of the located answers if there are any, or else "pixel". In a located
    file, the features of an image with no location have no geometry. None stands for the first
    answer's.
    """
    results = iter(results)
    if crs is None:
        first = next(results, None)
        crs = first[1].metadata.crs if first else _IMPLIED[0]
        # Unlike a list, an iterator lets go of the answer once it has been read.
        results = chain(iter([first] if first else []), results)
    return _write(results, name, crs, metadata, scratch, named=True)


def _write(
    results: Iterable[tuple[str, "SceneResult"]],
    name: str,
    crs: str,
    metadata: Mapping[str, Any],
    scratch: Path | None,
    *,
    named: bool,
) -> Iterator[bytes]:
    from skewbox.service.writers.table import Table

    # Pixel boxes are at hand whatever system the answer is in.
    check_format(name, None if name == "dota" else crs)
    table = Table(results, crs, metadata, named, scratch)
    module, function = FORMATS[name].writer.split(".")
    return getattr(import_module(f"{__name__}.{module}"), function)(table)
