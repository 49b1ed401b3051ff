"""A model folder: its card, its weights and its two ONNX graphs."""

import json
from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, ValidationError, model_validator

from skewbox.model.config import SCORE_FLOOR, DetectorConfig, Precision, Record
from skewbox.model.errors import ModelError
from skewbox.model.files import replacing

FORMAT_VERSION = 1
CARD_FILE = "card.json"
WEIGHTS_FILE = "weights.safetensors"
BUNDLED_MODEL = Path(__file__).parent / "bundled"

COMMON_CLASS_SIZE = 1000

TileSide = Annotated[int, Field(ge=64, multiple_of=32)]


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


class ModelCard(Record):
    format_version: int = FORMAT_VERSION
    name: str
    preset: str
    classes: tuple[str, ...] = Field(min_length=1)
    detector: DetectorConfig
    # A tile's height and width are each one of these.
    tile_sides: tuple[TileSide, ...] = Field((256, 384, 512, 640, 768, 1024), min_length=1)
    tile_overlap: int = Field(200, ge=0)
    # The finest and coarsest ground resolution, in metres a pixel, where known.
    gsd_range_m: tuple[float, float] | None = None
    min_score: float = Field(0.3, ge=SCORE_FLOOR, le=1)
    training_data: str
    # How many objects of each class, not counting difficult ones, the model learnt from.
    training_objects: dict[str, int] = Field(default_factory=dict)
    licence: str
    accuracy: Accuracy | None = None
    # On the same data. Without it, half precision is used only when asked for.
    fp16_accuracy: Accuracy | None = None

    @model_validator(mode="after")
    def _tiles_advance(self) -> Self:
        if self.tile_overlap >= max(self.tile_sides):
            raise ValueError("tile_overlap must be less than the largest of tile_sides")
        return self


def graph_files(precision: Precision = "fp32") -> tuple[str, str]:
    """The names of the trunk's and the head's ONNX files."""
    suffix = ".onnx" if precision == "fp32" else f".{precision}.onnx"
    return f"trunk{suffix}", f"head{suffix}"


def model_file(folder: Path, name: str) -> Path:
    path = folder / name
    if not path.is_file():
        remedy = f"; run 'skewbox export {folder}'" if name.endswith(".onnx") else ""
        raise ModelError(f"{folder} is not a complete model folder: it has no {name}{remedy}")
    return path


def read_card(folder: Path) -> ModelCard:
    path = model_file(folder, CARD_FILE)
    try:
        fields = json.loads(path.read_bytes())
        if fields["format_version"] > FORMAT_VERSION:
            raise ModelError(
                f"{path} has format version {fields['format_version']}, and this release reads up "
                f"to {FORMAT_VERSION}; upgrade skewbox"
            )
        return ModelCard.model_validate(fields)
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
    with replacing(folder / CARD_FILE) as path:
        path.write_text(card.model_dump_json(indent=2) + "\n", encoding="utf-8")
