"""Completes FastAPI's OpenAPI document with what the routes stream, and with examples."""

from typing import Any

from pydantic.json_schema import models_json_schema

from skewbox.service.api import problems
from skewbox.service.api.examples import EXAMPLES
from skewbox.service.api.schemas import Detections, JobDetections, ModelList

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


def complete(document: dict[str, Any]) -> dict[str, Any]:
    schemas = document["components"]["schemas"]
    models = Detections, JobDetections, ModelList, problems.Problem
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
        for status, description in problems.DESCRIPTIONS.items():
            responses[status] = {
                "description": description,
                "content": {problems.MEDIA_TYPE: content("Problem")},
            }
        responses["5XX"]["content"][problems.MEDIA_TYPE]["example"] = EXAMPLES["Busy"]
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
