"""Detection from Python, without a server."""

import io
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic_core import from_json, to_json

from skewbox.export.selection import load_runtime
from skewbox.model.files import replacing
from skewbox.model.store.hub import find_model
from skewbox.service.core.errors import OptionError, UnknownFormatError
from skewbox.service.core.settings import Settings
from skewbox.service.geo.georeferencing import LONGITUDE_LATITUDE, PIXEL_CRS
from skewbox.service.inference import pipeline
from skewbox.service.inference.batcher import Batcher
from skewbox.service.inference.options import DetectOptions
from skewbox.service.inference.results import SceneResult
from skewbox.service.io.sources import Source
from skewbox.service.raster.arrays import array_source
from skewbox.service.writers import FORMATS, format_of, write_result

if TYPE_CHECKING:
    from geopandas import GeoDataFrame
    from numpy.typing import ArrayLike
    from rasterio import Affine

PathName = str | os.PathLike[str]


class Result:
    """The objects in one image, best score first. Iterating gives GeoJSON features."""

    def __init__(self, result: SceneResult) -> None:
        self._result = result

    @property
    def metadata(self) -> dict[str, Any]:
        return self._result.metadata.model_dump(mode="json")

    @property
    def counts(self) -> dict[str, int]:
        return dict(self._result.metadata.counts)

    @property
    def crs(self) -> str | None:
        """The geometry's coordinate system. None for pixels, as GeoPandas has it."""
        crs = self._result.metadata.crs
        return None if crs == PIXEL_CRS else crs

    @property
    def __geo_interface__(self) -> dict[str, Any]:
        return from_json(b"".join(write_result(self._result, "geojson")))

    def __len__(self) -> int:
        return len(self._result.detections)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return iter(self.__geo_interface__["features"])

    def __repr__(self) -> str:
        warnings = self._result.metadata.warnings
        return f"Result(counts={self.counts}, crs={self.crs!r}, warnings={warnings})"

    def to_geopandas(self) -> "GeoDataFrame":
        """Makes a GeoDataFrame with its system, and with every column even if nothing was found."""
        import geopandas

        return geopandas.read_parquet(io.BytesIO(b"".join(write_result(self._result, "parquet"))))

    def save(self, path: PathName, format: str | None = None) -> None:
        """Writes a file in the format that its suffix stands for, unless one is named."""
        path = Path(path).expanduser()
        if (name := format or format_of(path)) is None:
            suffixes = ", ".join(known.suffix for known in FORMATS.values())
            raise OptionError(f"{path} names no format; end it in one of {suffixes}, or set format")
        pieces = write_result(self._result, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as partial, partial.open("wb") as file:
            file.writelines(pieces)


class Detector:
    """A loaded model. It needs no closing, and calls from several threads take turns.

    `model` is a folder or hf://owner/name. What is left out comes from SKEWBOX_MODEL,
    SKEWBOX_BACKEND and SKEWBOX_PRECISION, or else is the bundled model on the best backend.
    """

    def __init__(
        self,
        model: PathName | None = None,
        *,
        backend: str | None = None,
        precision: str | None = None,
    ) -> None:
        settings = Settings.load(backend=backend, precision=precision)
        # Not through the settings, which would split a folder's name at its commas.
        folder = settings.models[0] if model is None else find_model(os.fspath(model))
        self._runtime = load_runtime(
            folder, settings.engine_cache, settings.backend, settings.precision
        )
        self._lock = threading.Lock()

    @property
    def classes(self) -> tuple[str, ...]:
        return self._runtime.card.classes

    def detect(
        self,
        image: "PathName | ArrayLike",
        *,
        transform: "Affine | None" = None,
        crs: Any = None,
        output_crs: Any = None,
        band_axis: int | None = None,
        aoi: Any = None,
        **options: Any,
    ) -> Result:
        """Searches a file, or an array of (H, W), (H, W, bands) or (bands, H, W).

        `options` are those of /detect, such as `min_score` and `classes`. With an array's
        `transform`, `crs` is the array's own system, and `output_crs` chooses the result's.
        """
        if "format" in options:
            raise OptionError("format: choose it when saving, as in result.save('ships.gpkg')")
        if transform is None and output_crs is None:
            crs, output_crs = None, crs
        parsed = DetectOptions.parse(crs=_crs_name(output_crs), aoi=_geojson(aoi), **options)
        # The batcher's threads last no longer than the call.
        source = _source(image, band_axis, transform, crs)
        with self._lock, Batcher(self._runtime) as batcher:
            return Result(pipeline.detect(source, batcher, parsed))


def _source(image: Any, band_axis: int | None, transform: "Affine | None", crs: Any) -> Source:
    if hasattr(image, "__array__"):
        return array_source(image, band_axis=band_axis, transform=transform, crs=crs)
    if not isinstance(image, str | os.PathLike):
        raise UnknownFormatError(f"give a path or a NumPy array, not a {type(image).__name__}")
    if any(value is not None for value in (band_axis, transform, crs)):
        raise OptionError(
            "a file records its own bands and location: leave out transform and band_axis, and "
            "give only one of crs and output_crs"
        )
    return Source(Path(image).expanduser(), os.fspath(image))


def _crs_name(crs: Any) -> str | None:
    """Takes EPSG numbers, and the objects of rasterio and pyproj, as well as text."""
    if crs is None:
        return None
    return str(crs.to_epsg() if hasattr(crs, "to_epsg") else crs)


def _geojson(aoi: Any) -> str | None:
    if aoi is None or isinstance(aoi, str):
        return aoi
    # A GeoPandas object's GeoJSON does not name its coordinate system.
    if hasattr(aoi, "to_crs") and aoi.crs is not None:
        aoi = aoi.to_crs(LONGITUDE_LATITUDE)
    shapes = getattr(aoi, "__geo_interface__", aoi)
    return to_json(shapes, inf_nan_mode="null", serialize_unknown=True).decode()
