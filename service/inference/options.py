"""The options of one detection, declared once for HTTP and the command line."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    FiniteFloat,
    PositiveInt,
    ValidationError,
    field_validator,
)

from skewbox.model.config import SCORE_FLOOR, Record
from skewbox.service.core.errors import OptionError
from skewbox.service.core.parsing import CommaSeparated, describe_invalid

FormatName = Literal["geojson", "geojsonseq", "gpkg", "parquet", "csv", "dota"]


class DetectOptions(Record):
    min_score: FiniteFloat | None = Field(
        None,
        ge=0,
        le=1,
        description=f"Lowest score to report, down to {SCORE_FLOOR}. Default: each class's own",
    )
    classes: Annotated[tuple[str, ...] | None, CommaSeparated] = Field(
        None, description="Comma-separated class names. Default: all"
    )
    bands: Annotated[tuple[PositiveInt, ...] | None, CommaSeparated] = Field(
        None,
        description="One band number, or three for red, green and blue. Default: by its tags",
    )
    rescale: Annotated[tuple[FiniteFloat, ...] | None, CommaSeparated] = Field(
        None,
        description="The values low,high to map onto 0-255. Default: one stretch, unless 8-bit",
    )
    gsd: FiniteFloat | None = Field(
        None, ge=1e-4, le=1e5, description="Metres a pixel, for an image that has no location"
    )
    scale: FiniteFloat | None = Field(
        None,
        ge=0.01,
        le=16,
        description="The factor by which to enlarge or shrink first. Default: by ground resolution",
    )
    bbox: Annotated[tuple[FiniteFloat, ...] | None, CommaSeparated] = Field(
        None,
        description="The area west,south,east,north: degrees, or pixels with no location",
    )
    aoi: str | None = Field(None, description="GeoJSON polygons to search")
    height: FiniteFloat | None = Field(
        None,
        ge=-1000,
        le=10_000,
        description="The ground's metres above the ellipsoid, for RPCs. Default: their own",
    )
    crs: str | None = Field(
        None,
        description="The output's system, such as EPSG:32631, or pixel. Default: EPSG:4326",
    )
    format: FormatName = Field("geojson", description="The output format")

    @field_validator("bands")
    @classmethod
    def _one_or_three(cls, bands: tuple[int, ...] | None) -> tuple[int, ...] | None:
        if bands is not None and len(bands) not in (1, 3):
            raise ValueError("give one band number, or three")
        return bands

    @field_validator("rescale")
    @classmethod
    def _low_then_high(cls, values: tuple[float, ...] | None) -> tuple[float, ...] | None:
        if values is not None and not (len(values) == 2 and 1e-30 < values[1] - values[0] < 1e30):
            raise ValueError("give low,high with low below high")
        return values

    @field_validator("bbox")
    @classmethod
    def _four_edges(cls, edges: tuple[float, ...] | None) -> tuple[float, ...] | None:
        if edges is not None and not (
            len(edges) == 4 and edges[0] != edges[2] and -1e9 < edges[1] < edges[3] < 1e9
        ):
            raise ValueError("give west,south,east,north, with south below north")
        return edges

    @field_validator("crs")
    @classmethod
    def _pixel_or_epsg(cls, crs: str | None) -> str | None:
        if crs is None or crs.lower() == "pixel":
            return crs and "pixel"
        code = crs.upper().removeprefix("EPSG:")
        if not code.isdecimal():
            raise ValueError("give an EPSG code such as EPSG:32631, or pixel")
        return f"EPSG:{int(code)}"

    @classmethod
    def parse(cls, **values: Any) -> Self:
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise OptionError(describe_invalid(error.errors())) from None
