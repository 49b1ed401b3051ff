"""Scores a model on a labelled folder, through the path that serves requests."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from statistics import mean

from skewbox.export.runtimes.base import Runtime
from skewbox.model.card import COMMON_CLASS_SIZE, Accuracy, ModelCard
from skewbox.model.config import SCORE_FLOOR
from skewbox.model.data.dota import LabelFile, folder_of
from skewbox.model.detections import Detections
from skewbox.model.errors import DataError
from skewbox.model.scoring import Ranking, best_threshold, rank_by_class
from skewbox.service.scene.batcher import Batcher
from skewbox.service.scene.options import DetectOptions
from skewbox.service.scene.pipeline import detect
from skewbox.service.scene.raster import Source
from skewbox.service.scene.search import OnProgress


@dataclass(frozen=True)
class Evaluation:
    accuracy: Accuracy
    rankings: dict[str, Ranking]
    common_classes: list[str]


def check_scorable(labels: Mapping[Path, LabelFile], classes: tuple[str, ...]) -> None:
    if all(own.objects(classes).difficult.all() for own in labels.values()):
        raise DataError(
            f"{folder_of(labels)} has no object, other than difficult ones, of the "
            f"model's classes: {', '.join(classes)}"
        )


def evaluate(
    runtime: Runtime, labels: Mapping[Path, LabelFile], on_progress: OnProgress
) -> Evaluation:
    card = runtime.card
    check_scorable(labels, card.classes)
    options = DetectOptions(min_score=SCORE_FLOOR, crs="pixel")
    pairs = []
    with Batcher(runtime) as batcher, ThreadPoolExecutor(2 * runtime.streams) as pool:

        def search(path: Path) -> Detections:
            return detect(Source(path, str(path)), batcher, options).features.detections

        for found, own in zip(pool.map(search, labels), labels.values(), strict=True):
            pairs.append((found, own.objects(card.classes)))
            on_progress(len(pairs), len(labels))

    rankings = {card.classes[label]: ranking for label, ranking in rank_by_class(pairs).items()}
    ap50 = {name: 100 * ranking.average_precision() for name, ranking in rankings.items()}
    common = [name for name in ap50 if card.training_objects.get(name, 0) >= COMMON_CLASS_SIZE]
    accuracy = Accuracy(
        data=folder_name(folder_of(labels)),
        images=len(labels),
        backend=runtime.backend,
        precision=runtime.precision,
        map50=round(mean(ap50.values()), 2),
        common_map50=round(mean(ap50[name] for name in common), 2) if common else None,
        ap50={name: round(value, 2) for name, value in ap50.items()},
    )
    return Evaluation(accuracy, rankings, common)


def with_evaluation(card: ModelCard, evaluation: Evaluation) -> ModelCard:
    """A float32 result also sets the default threshold. A half-precision one is its companion."""
    new, old = evaluation.accuracy, card.accuracy
    if new.precision == "fp32":
        threshold = best_threshold(list(evaluation.rankings.values()))
        return card.model_copy(
            update={"accuracy": new, "fp16_accuracy": None, "min_score": threshold}
        )
    if old is None or (old.data, old.images) != (new.data, new.images):
        raise DataError("record the fp32 accuracy on the same data first")
    return card.model_copy(update={"fp16_accuracy": new})


def folder_name(folder: Path) -> str:
    """Enough to recognise a data set on a card, without the rest of its owner's path."""
    folder = folder.resolve()
    is_split = folder.name in ("train", "val", "test")
    return f"{folder.parent.name}/{folder.name}" if is_split else folder.name
