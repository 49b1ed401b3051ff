"""A model folder: its card, its weights and its ONNX graphs."""

import hashlib
import json
from pathlib import Path
from statistics import fmean
from typing import Annotated, Literal, Self

from pydantic import Field, ValidationError, model_validator

from skewbox.model.config import SCORE_FLOOR, DetectorConfig, Precision, Record
from skewbox.model.errors import ModelError
from skewbox.model.files import replacing
from skewbox.model.store.migrations import CARD_VERSION, migrate_card

CARD_FILE = "card.json"
WEIGHTS_FILE = "weights.safetensors"
YOLO_FILE = "yolo.onnx"
# The head without its RoIAlign, which a CPU runs in numba. It is optional.
POOLED_HEAD_FILE = "head.pooled.onnx"
INT8_TRUNK_FILE = "trunk.int8.onnx"
# Everything that a model folder may hold, as patterns.
MODEL_FILES = (CARD_FILE, WEIGHTS_FILE, YOLO_FILE, "trunk.*onnx", "head.*onnx")
BUNDLED_MODEL = Path(__file__).parent / "bundled"

_YOLO_MAX_IOU = 0.5
COMMON_CLASS_SIZE = 1000
# With this many validation objects a score is steady, and more should not drown the other classes.
_STEADY_CLASS_SIZE = 500
TILE_SIDES = (256, 384, 512, 640, 768, 1024)
# For quick networks: larger tiles, which waste less on overlap than the papers' 1024 and 200.
# 1120 is there because scenes so often have a side of 2048 or 4096.
ROOMY_TILE_SIDES, ROOMY_OVERLAP = (256, 384, 512, 640, 768, 896, 1024, 1120, 1280), 128

TileSide = Annotated[int, Field(ge=64, multiple_of=32)]
Threshold = Annotated[float, Field(ge=SCORE_FLOOR, le=1)]


class Accuracy(Record):
    """Average precision at IoU 0.5 by the VOC 2012 rule, in percent."""

    data: str
    images: int
    backend: str
    precision: str
    map50: float
    # Over the classes with at least `COMMON_CLASS_SIZE` training objects, if there are any.
    common_map50: float | None
    ap50: dict[str, float]
    # How many objects each class was scored on.
    objects: dict[str, int] = Field(default_factory=dict)

    def weighted_map50(self, objects: dict[str, int]) -> float:
        """The mean with each class weighed by its `objects`, since a rare one's score is noisy."""
        if not objects or objects.keys() != self.ap50.keys():
            return self.map50
        weights = [min(objects[name], _STEADY_CLASS_SIZE) for name in self.ap50]
        return fmean(list(self.ap50.values()), weights)


class ClassSize(Record):
    """What training measured of a class's length on the ground."""

    # No box outside these lengths is reported.
    length_range_m: tuple[float, float]
    # The coarsest metres a pixel that still show its small objects. Finer imagery may be reduced.
    reduce_to_m: float = Field(gt=0)


class YoloGraph(Record):
    """What an imported YOLO-OBB graph takes and gives."""

    # A box for every anchor; the boxes left by its own NMS; or the best boxes of an NMS-free head.
    output: Literal["anchors", "nms", "end-to-end"]
    # The height and width that it must be given, or None if it takes any.
    shape: tuple[int, int] | None
    batch: int = Field(ge=1)
    half_input: bool
    # The most boxes that it gives for a tile, or None if it gives every anchor's.
    max_detections: int | None


class ModelCard(Record):
    format_version: int = CARD_VERSION
    name: str
    preset: str
    classes: tuple[str, ...] = Field(min_length=1)
    # Our own network. An imported YOLO model has `yolo` instead.
    detector: DetectorConfig | None = None
    # A tile's height and width are each one of these.
    tile_sides: tuple[TileSide, ...] = Field(TILE_SIDES, min_length=1)
    tile_overlap: int = Field(200, ge=0)
    # The finest and coarsest ground resolution, in metres a pixel, where known.
    gsd_range_m: tuple[float, float] | None = None
    # Coarser scenes are enlarged towards this, where that was measured to find more.
    enlarge_to_m: float | None = Field(None, gt=0)
    # The length that nine in ten of each class's objects are within, where it was measured.
    class_lengths_m: dict[str, float] = Field(default_factory=dict)
    class_sizes: dict[str, ClassSize] = Field(default_factory=dict)
    # The default threshold, for the classes that have none of their own.
    min_score: Threshold = 0.3
    class_min_scores: dict[str, Threshold] = Field(default_factory=dict)
    training_data: str
    # How many objects of each class, not counting difficult ones, the model learnt from.
    training_objects: dict[str, int] = Field(default_factory=dict)
    licence: str
    accuracy: Accuracy | None = None
    # On the same data. Without its figure, a precision is used only when asked for.
    fp16_accuracy: Accuracy | None = None
    int8_accuracy: Accuracy | None = None
    # The fp32 accuracy on the validation splits of any further data sets.
    other_accuracies: tuple[Accuracy, ...] = ()
    # Whether the int8 trunk could overflow on a processor without VNNI.
    int8_needs_vnni: bool = True
    yolo: YoloGraph | None = None

    @property
    def network(self) -> DetectorConfig:
        """The `detector`, for the work that only a network of our own can do."""
        if self.detector is None:
            raise ModelError(
                f"{self.name} is an imported YOLO graph, which runs only as it is, on ONNX "
                "Runtime; to fine-tune or convert a model, use one from 'skewbox train' or from "
                "MMRotate"
            )
        return self.detector

    @property
    def max_iou(self) -> float:
        """The IoU above which two boxes of one class are one object."""
        return _YOLO_MAX_IOU if self.yolo else self.network.selection.max_iou

    @property
    def trained_classes(self) -> tuple[str, ...]:
        """The classes that its last training run taught: those of its newest heads."""
        added = self.detector.added_heads if self.detector else ()
        return tuple(self.classes[label] for label in added[-1]) if added else self.classes

    @property
    def min_scores(self) -> list[float]:
        """Each class's default threshold."""
        return [self.class_min_scores.get(name, self.min_score) for name in self.classes]

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if (self.detector is None) == (self.yolo is None):
            raise ValueError("it must have either detector or yolo")
        if self.tile_overlap >= max(self.tile_sides):
            raise ValueError("tile_overlap must be less than the largest of tile_sides")
        return self


def graph_files(precision: Precision = "fp32") -> tuple[str, str]:
    """The names of the trunk's and the head's ONNX files."""
    if precision == "int8":
        return INT8_TRUNK_FILE, graph_files()[1]
    suffix = ".onnx" if precision == "fp32" else f".{precision}.onnx"
    return f"trunk{suffix}", f"head{suffix}"


def model_file(folder: Path, name: str) -> Path:
    path = folder / name
    if folder.is_file():
        raise ModelError(f"{folder} is a file, not a model folder; convert it: skewbox import")
    if not path.is_file():
        raise ModelError(f"{folder} is not a complete model folder: it has no {name}{remedy(path)}")
    return path


def remedy(path: Path) -> str:
    """How to get a missing or damaged file back, as the end of a message."""
    if path.name == YOLO_FILE:
        return "; import the model again"
    if path.name == INT8_TRUNK_FILE and not path.exists():
        return f"; run 'skewbox export {path.parent} --precision int8 --data IMAGES'"
    return f"; run 'skewbox export {path.parent}'" if path.suffix == ".onnx" else ""


def files_of(folder: Path) -> list[Path]:
    return sorted(path for pattern in MODEL_FILES for path in folder.glob(pattern))


def model_digest(folder: Path) -> str:
    """Changes when the card or a graph does, and not when the folder is moved or copied."""
    card = read_card(folder)
    # Defaults are left out, so that a later release's new fields change nothing.
    digest = hashlib.sha256(card.model_dump_json(exclude_defaults=True).encode())
    names = [YOLO_FILE] if card.yolo else [*graph_files()]
    for name in names + [path.name for path in folder.glob(INT8_TRUNK_FILE)]:
        with model_file(folder, name).open("rb") as graph:
            digest.update(hashlib.file_digest(graph, "sha256").digest())
    return digest.hexdigest()


def read_card(folder: Path) -> ModelCard:
    path = model_file(folder, CARD_FILE)
    try:
        return ModelCard.model_validate(migrate_card(json.loads(path.read_bytes()), path))
    except ValidationError as error:
        first = error.errors()[0]
        raise ModelError(
            f"{path} is damaged: {'.'.join(map(str, first['loc']))}: {first['msg']}"
        ) from None
    except (ValueError, KeyError, TypeError):
        raise ModelError(
            f"{path} is damaged: it is not a JSON card with a format_version"
        ) from None


def write_card(card: ModelCard, folder: Path) -> None:
    card = card.model_copy(update={"format_version": CARD_VERSION})
    absent = "detector" if card.yolo else "yolo"
    with replacing(folder / CARD_FILE) as path:
        path.write_text(card.model_dump_json(indent=2, exclude={absent}) + "\n", encoding="utf-8")
