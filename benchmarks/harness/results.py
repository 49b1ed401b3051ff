"""Results that are made up, without a model, for the code that writes them."""

import numpy as np

from skewbox.model.structures.boxes import corners
from skewbox.model.structures.detections import Detections
from skewbox.service.inference.results import Metadata, SceneResult

# A pixel's step, and the first pixel's place. All but the last turn the rings over.
PLACES = {
    "EPSG:4326": ([7e-6, -4.5e-6], [4.3, 51.9]),
    "EPSG:32631": ([0.5, -0.5], [590_000, 5_750_000]),
    "pixel": ([1, 1], [0, 0]),
}


def made_up(count, crs="EPSG:4326", *, classes=("ship", "plane"), place=None, seed=0):
    random = np.random.default_rng(seed)
    boxes = random.uniform([0, 0, 20, 5, -1.57], [1000, 1000, 80, 20, 1.57], (count, 5))
    scores = np.sort(random.uniform(0.05, 1, count))[::-1]
    found = Detections(boxes, scores, np.arange(count) % len(classes))
    step, origin = place or PLACES[crs]
    measured = np.array([boxes[:, 2] / 2, boxes[:, 3] / 2, random.uniform(0, 179, count)])
    if crs == "pixel":
        measured[:] = np.nan
    metadata = Metadata.model_construct(
        crs=crs, width=1000, height=1000, warnings=["Positions are approximate."]
    )
    columns = dict(zip(("length_m", "width_m", "azimuth"), measured, strict=True))
    found = found.with_columns(outline=corners(boxes) * step + origin, **columns)
    return SceneResult(found, classes, metadata)
