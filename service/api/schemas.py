"""The shapes of the answers, for the OpenAPI document. Faster code writes the answers."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, create_model

from skewbox.model.card import YoloCard, YoloGraph
from skewbox.service.jobs.records import Status
from skewbox.service.scene.pipeline import Metadata

Position = Annotated[list[float], Field(min_length=2, max_length=2)]
Ring = Annotated[list[Position], Field(min_length=4)]


class Polygon(BaseModel):
    """One closed counter-clockwise ring, longitude or x first."""

    type: Literal["Polygon"]
    coordinates: list[Ring]


class MultiPolygon(BaseModel):
    """A box that is split at the antimeridian."""

    type: Literal["MultiPolygon"]
    coordinates: list[list[Ring]]


class Properties(BaseModel):
    class_: str = Field(alias="class", title="Class")
    score: float = Field(ge=0, le=1)
    x_px: float = Field(description="Of the centre, from the source image's left edge")
    y_px: float = Field(description="Of the centre, down from its top edge")
    length_px: float = Field(ge=0, description="The long side")
    width_px: float = Field(ge=0, description="The short side")
    angle_deg: float = Field(ge=-90, lt=90, description="Of the long side, clockwise from x")
    length_m: float | None = Field(description="On the ground. Null where unknown")
    width_m: float | None = Field(description="On the ground. Null where unknown")
    azimuth_deg: float | None = Field(
        ge=0, lt=180, description="Of the long side, from true north. Null with no location"
    )


class Feature(BaseModel):
    type: Literal["Feature"]
    id: int
    geometry: Polygon | MultiPolygon
    properties: Properties


class NamedCrs(BaseModel):
    """Present only for a system other than EPSG:4326, so that GDAL and QGIS place the file."""

    type: Literal["name"]
    properties: dict[Literal["name"], str]


class Detections(BaseModel):
    """An RFC 7946 FeatureCollection, best score first."""

    type: Literal["FeatureCollection"]
    metadata: Metadata
    crs: NamedCrs | None = None
    features: list[Feature]


class JobProperties(Properties):
    image: str = Field(description="The input's name")


class JobFeature(BaseModel):
    type: Literal["Feature"]
    id: int
    geometry: Polygon | MultiPolygon | None = Field(
        description="Null for an input with no location, among others that have one"
    )
    properties: JobProperties


class JobMetadata(BaseModel):
    job: str
    status: Status
    crs: str
    model: str
    backend: str
    precision: str | None
    mosaic: bool
    images: int = Field(description="The inputs that succeeded")
    counts: dict[str, int]
    warnings: list[str]


class JobDetections(BaseModel):
    """An RFC 7946 FeatureCollection, input by input and best score first."""

    type: Literal["FeatureCollection"]
    metadata: JobMetadata | Metadata = Field(description="The job's, or with `input` that image's")
    crs: NamedCrs | None = None
    features: list[JobFeature]


_CARD: dict[str, Any] = {
    name: (field.annotation, field) for name, field in YoloCard.model_fields.items()
} | {"yolo": (YoloGraph | None, None)}
ServedModel = create_model(
    "ServedModel",
    __doc__="A model's card, and how it runs here.",
    backend=(str, ...),
    precision=(str, ...),
    warnings=(list[str], Field(description="Why a faster backend is not in use")),
    **_CARD,
)
ModelList = create_model("ModelList", models=(list[ServedModel], ...))
