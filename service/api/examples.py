"""The OpenAPI document's example of each answer."""

from typing import Any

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
