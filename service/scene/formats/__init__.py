"""The output formats. Each one's module, and the library behind it, is imported on first use."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from importlib import import_module
from itertools import chain
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any

from skewbox.service.scene.errors import OptionError

if TYPE_CHECKING:
    from skewbox.service.scene.pipeline import Answer

_PIXELS = ("pixel",)
# What a reader assumes of a file that names no system.
_IMPLIED = ("EPSG:4326", *_PIXELS)


@dataclass(frozen=True)
class Format:
    media_type: str
    suffix: str
    holds_metadata: bool = False
    # The only systems that it can be written in. None is any.
    systems: tuple[str, ...] | None = None
    # Whether `write_answers` gives a ZIP archive, as one file cannot hold several images.
    zips_jobs: bool = False

    @property
    def job_media_type(self) -> str:
        return "application/zip" if self.zips_jobs else self.media_type

    @property
    def job_suffix(self) -> str:
        return ".zip" if self.zips_jobs else self.suffix


# Each name is also that of a module here, with a function `write`.
FORMATS = {
    "geojson": Format("application/geo+json", ".geojson", holds_metadata=True),
    "geojsonseq": Format("application/geo+json-seq", ".geojsons", systems=_IMPLIED),
    "gpkg": Format("application/geopackage+sqlite3", ".gpkg", holds_metadata=True),
    "parquet": Format("application/vnd.apache.parquet", ".parquet", holds_metadata=True),
    "csv": Format("text/csv; charset=utf-8", ".csv", systems=_IMPLIED),
    "dota": Format("text/plain; charset=utf-8", ".txt", systems=_PIXELS, zips_jobs=True),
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


def write_answer(answer: "Answer", name: str, scratch: Path | None = None) -> Iterator[bytes]:
    """One image's file, in pieces. Temporary files go in `scratch`, until the iterator closes."""
    metadata = answer.metadata
    return _write([("", answer)], name, metadata.crs, metadata.model_dump(), scratch, named=False)


def write_answers(
    answers: Iterable[tuple[str, "Answer"]],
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
    answers = iter(answers)
    if crs is None:
        first = next(answers, None)
        crs = first[1].metadata.crs if first else _IMPLIED[0]
        # Unlike a list, an iterator lets go of the answer once it has been read.
        answers = chain(iter([first] if first else []), answers)
    return _write(answers, name, crs, metadata, scratch, named=True)


def _write(
    answers: Iterable[tuple[str, "Answer"]],
    name: str,
    crs: str,
    metadata: Mapping[str, Any],
    scratch: Path | None,
    *,
    named: bool,
) -> Iterator[bytes]:
    from skewbox.service.scene.formats.table import Table

    # Pixel boxes are at hand whatever system the answer is in.
    check_format(name, None if name == "dota" else crs)
    table = Table(answers, crs, metadata, named, scratch)
    return import_module(f"{__name__}.{name}").write(table)
