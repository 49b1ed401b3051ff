"""The page's calls for what a job found."""

import json
from functools import lru_cache
from typing import Annotated, Any

import numpy as np
from fastapi import APIRouter, Query, Response

from skewbox.service.jobs.records import InputStatus, Order
from skewbox.service.jobs.runner import Runner
from skewbox.service.jobs.store import answer_of
from skewbox.service.scene.features import Features
from skewbox.service.scene.location import LONGITUDE_LATITUDE
from skewbox.service.scene.preview import COLOURS

_PAGE_OF_INPUTS = 100


def objects_router(runner: Runner) -> APIRouter:
    router, store = APIRouter(prefix="/jobs/{id}"), runner.store

    def usual_score(order: Order) -> float:
        """The model's default, unless the job asked for more."""
        served = runner.models.served.get(order.model)
        default = served.batcher.runtime.card.min_score if served else 0
        return max(default, order.options.min_score or 0)

    # A mosaic's inputs lose objects when it finishes, hence `stored`.
    @lru_cache(maxsize=1 << 14)
    def count_above(job: str, index: int, stored: int, score: float) -> int:
        with store.open(job) as database:
            return int(np.sum(answer_of(database, index).features.detections.scores >= score))

    @router.get("/overview")
    def overview(id: str, offset: Annotated[int, Query(ge=0, le=1 << 31)] = 0) -> dict[str, Any]:
        """A page of inputs, counted at the score that the slider starts from."""
        with store.open(id) as database:
            order, state = database.order(), database.state()
            texts = database.inputs_json(None, offset, _PAGE_OF_INPUTS)
        inputs, score = list(map(InputStatus.model_validate_json, texts)), usual_score(order)
        count: int | None = sum(state.counts.values())
        if order.options.min_score is not None and order.options.min_score < score:
            for shown in inputs:
                shown.count = shown.count and count_above(id, shown.index, shown.count, score)
            count = (
                sum(shown.count or 0 for shown in inputs) if len(inputs) == state.total else None
            )
        listed = [shown.model_dump(include={"index", "name", "count", "error"}) for shown in inputs]
        return {"min_score": score, "count": count, "inputs": listed}

    @router.get("/inputs/{index}/boxes")
    def boxes(id: str, index: int) -> Response:
        """A line of JSON, then each of its `columns` as little-endian doubles."""
        with store.open(id) as database:
            answer = answer_of(database, index)
            name = database.entry(index).name
        columns = _columns(answer.features, answer.metadata.crs)
        head = answer.metadata.model_dump() | {
            "name": name,
            "classes": answer.classes,
            "colours": COLOURS,
            "columns": list(columns),
        }
        line = json.dumps(head).encode()
        # A browser takes doubles in place only at a multiple of eight bytes.
        line += b" " * (7 - len(line) % 8) + b"\n"
        values = np.array(list(columns.values()), "<f8").tobytes()
        return Response(line + values, media_type="application/octet-stream")

    return router


def _columns(features: Features, crs: str) -> dict[str, Any]:
    found, corner, opposite = features.detections, features.outlines[:, 0], features.outlines[:, 2]
    east, north = ((corner + opposite) / 2).T
    if crs == LONGITUDE_LATITUDE:
        across = (opposite[:, 0] - corner[:, 0] + 180) % 360 - 180
        east = (corner[:, 0] + across / 2 + 180) % 360 - 180
    return {
        "score": found.scores,
        "label": found.labels,
        **dict(zip(("x", "y", "length", "width", "angle"), found.boxes.T, strict=True)),
        "length_m": features.lengths,
        "width_m": features.widths,
        "azimuth": features.azimuths,
        "east": east,
        "north": north,
    }
