"""Scores a model on labelled images, through the path that serves requests."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from statistics import mean

import shapely

from skewbox.export.runtimes.base import Runtime
from skewbox.model.boxes import Floats, enclosing_boxes
from skewbox.model.card import COMMON_CLASS_SIZE, Accuracy, ModelCard
from skewbox.model.config import SCORE_FLOOR
from skewbox.model.data.labelled import Objects
from skewbox.model.data.labels import match_classes
from skewbox.model.detections import Detections
from skewbox.model.errors import DataError
from skewbox.model.scoring import Ranking, best_threshold, rank_by_class
from skewbox.service.learning.datasets import Sample, Split
from skewbox.service.learning.ground import open_ground, with_short_edges
from skewbox.service.scene.batcher import Batcher
from skewbox.service.scene.options import DetectOptions
from skewbox.service.scene.pipeline import detect
from skewbox.service.scene.raster import Source
from skewbox.service.scene.search import OnProgress

_AOI_MARGIN = 8


class Scores(Accuracy):
    """Beside what a card records: the VOC 2007 rule, and the mean over IoUs of 0.5 to 0.95."""

    map50_voc07: float
    map50_95: float
    ap50_voc07: dict[str, float]
    ap50_95: dict[str, float]


@dataclass(frozen=True)
class Found:
    """One image's detections, and their (N, 4, 2) corners in its pixels."""

    detections: Detections
    outlines: Floats


@dataclass(frozen=True)
class Evaluation:
    scores: Scores
    rankings: dict[str, Ranking]
    common_classes: list[str]

    @property
    def accuracy(self) -> Accuracy:
        return Accuracy(**self.scores.model_dump(include=set(Accuracy.model_fields)))


def check_scorable(split: Split, classes: tuple[str, ...]) -> None:
    if not match_classes(split.counts(), classes):
        raise DataError(
            f"{split.name} has no object, other than difficult ones, of the "
            f"model's classes: {', '.join(classes)}"
        )


def predict(runtime: Runtime, split: Split, on_progress: OnProgress) -> list[Found]:
    found = []
    with Batcher(runtime) as batcher:

        def search(sample: Sample) -> Found:
            options = DetectOptions(min_score=SCORE_FLOOR, crs="pixel", aoi=_aoi(sample))
            features = detect(Source(sample.path, str(sample.path)), batcher, options).features
            return Found(features.detections, features.outlines)

        with ThreadPoolExecutor(2 * runtime.streams) as pool:
            for own in pool.map(search, split):
                found.append(own)
                on_progress(len(found), len(split.samples))
    return found


def score(runtime: Runtime, split: Split, found: Sequence[Found]) -> Evaluation:
    card = runtime.card
    pairs = [_comparable(*pair, card.classes) for pair in zip(split, found, strict=True)]
    rankings = {card.classes[label]: ranking for label, ranking in rank_by_class(pairs).items()}
    common = [name for name in rankings if card.training_objects.get(name, 0) >= COMMON_CLASS_SIZE]

    def measure(rule: Callable[[Ranking], float], names: Sequence[str]) -> float:
        return round(100 * mean(rule(rankings[name]) for name in names), 2)

    rules = {
        "ap50": Ranking.average_precision,
        "ap50_voc07": Ranking.eleven_point_precision,
        "ap50_95": Ranking.precision_over_ious,
    }
    scores = Scores.model_validate(
        {
            "data": split.name,
            "images": len(pairs),
            "backend": runtime.backend,
            "precision": runtime.precision,
            "common_map50": measure(Ranking.average_precision, common) if common else None,
            **{f"m{field}": measure(rule, list(rankings)) for field, rule in rules.items()},
            **{field: {n: measure(rule, [n]) for n in rankings} for field, rule in rules.items()},
        }
    )
    return Evaluation(scores, rankings, common)


def with_evaluation(card: ModelCard, evaluation: Evaluation) -> ModelCard:
    """A float32 result also sets the default threshold. Other precisions' are set beside it."""
    new, old = evaluation.accuracy, card.accuracy
    if new.precision == "fp32":
        rankings = list(evaluation.rankings.values())
        threshold = best_threshold(rankings) if new.map50 else card.min_score
        outdated = {"fp16_accuracy": None, "int8_accuracy": None}
        return card.model_copy(update={"accuracy": new, "min_score": threshold, **outdated})
    if old is None or (old.data, old.images) != (new.data, new.images):
        raise DataError("record the fp32 accuracy on the same data first")
    return card.model_copy(update={f"{new.precision}_accuracy": new})


def _aoi(sample: Sample) -> str | None:
    """A small labelled part of a large scene should not cost a search of all of it."""
    if sample.labels.area is None:
        return None
    area = sample.area.buffer(_AOI_MARGIN, join_style="mitre")
    if sample.frame.footprint is not None:
        with open_ground(sample.path) as ground:
            area = shapely.transform(with_short_edges(area), ground.from_pixels)
    return shapely.to_geojson(area)


def _comparable(sample: Sample, found: Found, classes: Sequence[str]) -> tuple[Detections, Objects]:
    """Both on square ground, without the detections that lie where nothing was labelled."""
    aspect, area, detections = sample.frame.aspect, sample.labels.area, found.detections
    squared = replace(detections, boxes=enclosing_boxes(found.outlines * aspect))
    if area is not None:
        squared = squared[shapely.intersects_xy(area, detections.boxes[:, :2])]
    return squared, sample.labels.objects(classes, aspect)
