"""Completes FastAPI's OpenAPI document with the shapes that the routes stream, and examples."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, create_model
from pydantic.json_schema import models_json_schema

from skewbox.model.store.card import ModelCard
from skewbox.service.api.responses import DESCRIPTIONS, MEDIA_TYPE, Problem
from skewbox.service.inference.results import Metadata
from skewbox.service.jobs.records import Status

Position = Annotated[list[float], Field(min_length=2, max_length=2)]
Ring = Annotated[list[Position], Field(min_length=4)]


_CARD: dict[str, Any] = {
    name: (field.annotation, field)
    for name, field in ModelCard.model_fields.items()
    if name != "detector"
}
ServedModel = create_model(
    "ServedModel",
    __doc__="A model's card, and how it runs here.",
    backend=(str, ...),
    precision=(str, ...),
    warnings=(list[str], Field(description="Why a faster backend is not in use")),
    **_CARD,
)
ModelList = create_model("ModelList", models=(list[ServedModel], ...))

_JOB = "18ab9c4e2f7d31-5d41c07be9a2f6308c1e74ab"
_COUNTS = {"small-vehicle": 1}
_RAN_ON = {"model": "nano", "backend": "onnxruntime", "precision": "fp32"}
_CORNERS = [
    [-104.775071, 38.953613],
    [-104.775046, 38.953613],
    [-104.775046, 38.953657],
    [-104.77507, 38.953658],
]
_PROPERTIES = {
    "class": "small-vehicle",
    "score": 0.67,
    "x_px": 155.68,
    "y_px": 95.13,
    "length_px": 33.23,
    "width_px": 14.33,
    "angle_deg": -89.61,
    "length_m": 4.986,
    "width_m": 2.148,
    "azimuth_deg": 0.53,
}
_FEATURE = {
    "type": "Feature",
    "id": 0,
    "geometry": {"type": "Polygon", "coordinates": [[*_CORNERS, _CORNERS[0]]]},
    "properties": _PROPERTIES,
}
_PROBLEM = {"type": "about:blank", "request_id": "5f0c2a9e41d7b386"}

EXAMPLES: dict[str, dict[str, Any]] = {
    "Detections": {
        "type": "FeatureCollection",
        "metadata": {
            "crs": "EPSG:4326",
            **_RAN_ON,
            "width": 383,
            "height": 232,
            "bands": [1, 2, 3],
            "rescale": None,
            "scale": 1.0,
            "gsd_m": 0.15,
            "min_score": 0.6,
            "tiles": 1,
            "counts": _COUNTS,
            "unseen_classes": [],
            "seconds": 0.03,
            "warnings": [],
        },
        "features": [_FEATURE],
    },
    "JobDetections": {
        "type": "FeatureCollection",
        "metadata": {
            "job": _JOB,
            "status": "successful",
            "crs": "EPSG:4326",
            **_RAN_ON,
            "mosaic": False,
            "images": 1,
            "counts": _COUNTS,
            "warnings": [],
        },
        "features": [_FEATURE | {"properties": {"image": "scene.tif", **_PROPERTIES}}],
    },
    "Job": {
        "id": _JOB,
        "type": "process",
        "status": "running",
        "message": None,
        "progress": 40,
        "seconds_left": 12.0,
        "created": "2026-05-04T09:30:00Z",
        "started": "2026-05-04T09:30:00Z",
        "updated": "2026-05-04T09:30:08Z",
        "finished": None,
        "model": "nano",
        "precision": "fp32",
        "input_counts": {"total": 1, "successful": 0, "failed": 0, "skipped": 0},
        "counts": {},
        "warnings": [],
        "links": [{"rel": "self", "href": f"/jobs/{_JOB}"}],
        "inputs": [{"index": 0, "name": "scene.tif", "status": "running", "progress": 40}],
        "skipped": [],
    },
    "ModelList": {
        "models": [
            {
                "name": "harbour",
                "preset": "nano",
                "classes": ["ship", "crane"],
                "gsd_range_m": [0.3, 0.6],
                "min_score": 0.45,
                "training_data": "Our own labels",
                "licence": "CC-BY-NC-4.0",
                "backend": "onnxruntime",
                "precision": "fp32",
                "warnings": [],
            }
        ]
    },
    "Problem": _PROBLEM
    | {"title": "Unprocessable Content", "status": 422, "detail": "score is not a known parameter"},
    "Busy": _PROBLEM
    | {
        "title": "Service Unavailable",
        "status": 503,
        "detail": "the disk for temporary files is full; free some space",
    },
}

_SCHEMAS = "#/components/schemas/"
_GEOJSON = "application/geo+json"
# The schema of each JSON answer. Its example has the same name.
_ANSWERS = {
    ("post", "/detect", "200", _GEOJSON): "Detections",
    ("get", "/models", "200", "application/json"): "ModelList",
    ("post", "/jobs", "202", "application/json"): "Job",
    ("get", "/jobs/{id}", "200", "application/json"): "Job",
    ("get", "/jobs/{id}/results", "200", _GEOJSON): "JobDetections",
}
_REQUEST_ID = {"description": "The request's own, or a new one", "schema": {"type": "string"}}
_WARNINGS = {
    "description": "A JSON array, for a format that has no room for metadata",
    "schema": {"type": "string"},
}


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
    x_px: float = Field(description="The centre's distance from the source image's left edge")
    y_px: float = Field(description="The centre's distance down from its top edge")
    length_px: float = Field(ge=0, description="The long side")
    width_px: float = Field(ge=0, description="The short side")
    angle_deg: float = Field(ge=-90, lt=90, description="The long side's angle, clockwise from x")
    length_m: float | None = Field(description="The long side in metres. Null where unknown")
    width_m: float | None = Field(description="The short side in metres. Null where unknown")
    azimuth_deg: float | None = Field(
        ge=0, lt=180, description="The long side's bearing from true north. Null with no location"
    )


class Feature(BaseModel):
    type: Literal["Feature"]
    id: int
    geometry: Polygon | MultiPolygon
    properties: Properties


class NamedCrs(BaseModel):
    """A coordinate system other than EPSG:4326, named so that GDAL and QGIS place the file."""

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
        description="The outline. Null for an input with no location, among others that have one"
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


def complete(document: dict[str, Any]) -> dict[str, Any]:
    schemas = document["components"]["schemas"]
    models = Detections, JobDetections, ModelList, Problem
    _, added = models_json_schema(
        [(model, "serialization") for model in models], ref_template=_SCHEMAS + "{model}"
    )
    schemas |= added["$defs"]
    # FastAPI's own errors are never sent.
    for name in ("HTTPValidationError", "ValidationError"):
        schemas.pop(name, None)

    def content(name: str) -> dict[str, Any]:
        return {"schema": {"$ref": _SCHEMAS + name}, "example": EXAMPLES[name]}

    paths = document["paths"]
    for operation in (operation for methods in paths.values() for operation in methods.values()):
        responses = operation["responses"]
        responses.pop("422", None)
        for status, description in DESCRIPTIONS.items():
            responses[status] = {
                "description": description,
                "content": {MEDIA_TYPE: content("Problem")},
            }
        responses["5XX"]["content"][MEDIA_TYPE]["example"] = EXAMPLES["Busy"]
        for response in responses.values():
            response.setdefault("headers", {})["X-Request-ID"] = _REQUEST_ID
    for (method, path, status, media_type), name in _ANSWERS.items():
        response = paths[path][method]["responses"][status]
        if media_type == _GEOJSON:
            response["headers"]["Skewbox-Warnings"] = _WARNINGS
            response["content"] = {other: _file(other) for other in response["content"]}
        response["content"][media_type] = content(name)
    return document


def _file(media_type: str) -> dict[str, Any]:
    is_text = media_type.startswith("text/") or "json" in media_type
    return {"schema": {"type": "string"} | ({} if is_text else {"format": "binary"})}
