"""Runs a model on labelled images, as it serves requests, for its scores and false alarms."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import mean
from typing import Any

import numpy as np
import shapely

from skewbox.export.runtimes.base import Runtime
from skewbox.export.runtimes.onnx import OnnxCpuRuntime
from skewbox.model.config import SCORE_FLOOR
from skewbox.model.data.options import SetOptions
from skewbox.model.data.samples import FalseAlarms, Objects, match_classes, too_short_to_label
from skewbox.model.engine.metrics import Ranking, best_threshold, rank_by_class
from skewbox.model.errors import DataError
from skewbox.model.store.card import COMMON_CLASS_SIZE, Accuracy, ModelCard
from skewbox.model.structures.boxes import canonical, enclosing_boxes, upright_hulls
from skewbox.model.structures.detections import Detections
from skewbox.model.structures.iou import iou_matrix
from skewbox.service.datasets.dataset import Sample, Split
from skewbox.service.datasets.rasters import open_ground_transform
from skewbox.service.geo.geometry import with_short_edges
from skewbox.service.inference.batcher import Batcher
from skewbox.service.inference.options import DetectOptions
from skewbox.service.inference.pipeline import detect
from skewbox.service.io.sources import Source

_AOI_MARGIN = 8
# A class's own best threshold counts for half with this many objects, and the model's for the rest.
_OBJECTS_FOR_HALF = 20

_MIN_SCORE = 0.25
# A box that overlaps a label by more than this is on that object, however badly.
_MAX_IOU = 0.3


# Told the images done and the images in all.
OnProgress = Callable[[int, int], None]


class Scores(Accuracy):
    """A card's accuracy, with the VOC 2007 rule and the mean over IoUs of 0.5 to 0.95."""

    map50_voc07: float
    map50_95: float
    ap50_voc07: dict[str, float]
    ap50_95: dict[str, float]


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


def predict(runtime: Runtime, split: Split, on_progress: OnProgress) -> list[Detections]:
    found = []
    with Batcher(runtime) as batcher:

        def run(sample: Sample) -> Detections:
            options = DetectOptions(
                min_score=SCORE_FLOOR, crs="pixel", aoi=_aoi(sample), gsd=sample.stated_gsd
            )
            return detect(Source(sample.path, str(sample.path)), batcher, options).detections

        with ThreadPoolExecutor(2 * runtime.streams) as pool:
            for own in pool.map(run, split):
                found.append(own)
                on_progress(len(found), len(split.samples))
    return found


def score(runtime: Runtime, split: Split, found: Sequence[Detections]) -> Evaluation:
    card = runtime.card
    pairs = [
        _comparable(*pair, card.classes, split.options) for pair in zip(split, found, strict=True)
    ]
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
            "objects": {name: ranking.object_count for name, ranking in rankings.items()},
            "backend": runtime.backend,
            "precision": runtime.precision,
            "common_map50": measure(Ranking.average_precision, common) if common else None,
            **{f"m{field}": measure(rule, list(rankings)) for field, rule in rules.items()},
            **{field: {n: measure(rule, [n]) for n in rankings} for field, rule in rules.items()},
        }
    )
    return Evaluation(scores, rankings, common)


def count_reported(card: ModelCard, split: Split, found: Sequence[Detections]) -> int:
    """The objects at the default thresholds, of the classes that a split labels."""
    joined = Detections.join(found)
    thresholds = np.where([split.labels_class(name) for name in card.classes], card.min_scores, 2)
    return int((joined.scores >= thresholds[joined.labels]).sum())


def with_evaluation(card: ModelCard, evaluation: Evaluation, *others: Evaluation) -> ModelCard:
    """A float32 result also sets the default thresholds. Other precisions' are set beside it."""
    new, old = evaluation.accuracy, card.accuracy
    if new.precision == "fp32":
        accuracies = {
            "accuracy": new,
            "other_accuracies": tuple(own.accuracy for own in others) or card.other_accuracies,
            "fp16_accuracy": None,
            "int8_accuracy": None,
        }
        return card.model_copy(update=accuracies | _thresholds(card, [evaluation, *others]))
    if old is None or (old.data, old.images) != (new.data, new.images):
        raise DataError("record the fp32 accuracy on the same data first")
    return card.model_copy(update={f"{new.precision}_accuracy": new})


def _thresholds(card: ModelCard, evaluations: Sequence[Evaluation]) -> dict[str, Any]:
    """The best F1 of each class that the model finds at all. The others keep theirs."""
    rankings = defaultdict(list)
    for evaluation in evaluations:
        for name, ranking in evaluation.rankings.items():
            if ranking.average_precision():
                rankings[name].append(ranking)
    usual = card.min_score
    if 2 * len(rankings) >= len(card.classes):
        usual = best_threshold([ranking for own in rankings.values() for ranking in own])
    # Under this, an object could be counted again as a second class.
    ceiling = None if card.yolo else card.network.selection.second_label_ceiling
    least = ceiling if ceiling and len(card.classes) > 1 else SCORE_FLOOR
    by_class = dict(card.class_min_scores)
    for name, own in rankings.items():
        count = sum(ranking.object_count for ranking in own)
        share = count / (count + _OBJECTS_FOR_HALF)
        by_class[name] = max(round(share * best_threshold(own) + (1 - share) * usual, 2), least)
    return {"min_score": max(usual, least), "class_min_scores": by_class}


def _aoi(sample: Sample) -> str | None:
    """A small labelled part of a large scene should not cost a search of all of it."""
    if sample.labels.area is None:
        return None
    area = sample.area.buffer(_AOI_MARGIN, join_style="mitre")
    if sample.raster.footprint is not None:
        with open_ground_transform(sample.path) as ground:
            area = shapely.transform(with_short_edges(area), ground.from_pixels)
    return shapely.to_geojson(area)


def _comparable(
    sample: Sample, found: Detections, classes: Sequence[str], options: SetOptions
) -> tuple[Detections, Objects]:
    """Puts detections and labels on square ground, less those that the labels say nothing of."""
    aspect, area, detections = sample.raster.aspect, sample.labels.area, found
    squared = replace(detections, boxes=enclosing_boxes(found.columns["outline"] * aspect))
    truth = sample.labels.objects(classes, aspect)
    if options.boxes == "upright":
        # An upright label is the hull of a ship's box, but no larger than an aircraft's own box.
        own, hulls = squared.boxes, canonical(upright_hulls(squared.boxes))
        fits = [iou_matrix(boxes, truth.boxes).max(axis=1, initial=0) for boxes in (own, hulls)]
        squared = replace(squared, boxes=np.where((fits[0] > fits[1])[:, None], own, hulls))
    counted = ~too_short_to_label(detections.boxes, sample.labels.boxes, options.min_length_px)
    if area is not None:
        counted &= shapely.intersects_xy(area, detections.boxes[:, :2])
    return squared[counted], truth


def mine_false_alarms(model: Path, splits: Sequence[Split]) -> tuple[FalseAlarms, ...]:
    return tuple(_mine(model, own) if own.options.mine_false_alarms else {} for own in splits)


def _mine(model: Path, split: Split) -> FalseAlarms:
    runtime, mined = OnnxCpuRuntime(model), {}
    labelled = np.array([split.labels_class(name) for name in runtime.card.classes])
    results = predict(runtime, split, lambda done, total: None)
    for place, (sample, result) in enumerate(zip(split, results, strict=True)):
        found, truth = result, sample.labels.boxes
        boxes = found.boxes[(found.scores >= _MIN_SCORE) & labelled[found.labels]]
        is_false = iou_matrix(boxes, truth).max(axis=1, initial=0) < _MAX_IOU
        is_false &= ~too_short_to_label(boxes, truth, split.options.min_length_px)
        if is_false.any():
            mined[place] = boxes[is_false].round(1).tolist()
    return mined
