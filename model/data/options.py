"""What a user may choose about how a data set is read and trained on."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from skewbox.model.config import Record

Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
ValShare = Annotated[float, Field(ge=0, le=0.5)]


def _in_order(pair: tuple[float, float]) -> tuple[float, float]:
    if pair[0] > pair[1]:
        raise ValueError("give the smaller number first")
    return pair


Range = Annotated[tuple[Positive, Positive], AfterValidator(_in_order)]


class DatasetOptions(Record):
    """The options for reading data sets. None takes the default."""

    split: str | None = None
    val_split: str | None = None
    # The share of the training data that is held out.
    val_share: float | None = None
    # For GIS layers: the attribute that holds the class, or one class for every object.
    class_field: str | None = None
    class_name: str | None = None
    # Whether labels outside their image are kept, and images are never resampled.
    as_stored: bool = False
    # Whether a label file's `gsd:` line gives its image's resolution.
    gsd_lines: bool = True


class SetOptions(Record):
    """How one data set was labelled, and how it is trained on."""

    # Its share of the crops, relative to the other sets'.
    weight: Positive = 1.0
    # The classes of which every object is labelled. By default, those that its labels name, or
    # all if they name none.
    classes: Literal["all"] | tuple[str, ...] | None = None
    # Upright boxes say where an object is, and not its shape or heading.
    boxes: Literal["oriented", "upright"] = "oriented"
    # Shorter objects were not labelled.
    min_length_px: float = Field(0.0, ge=0, allow_inf_nan=False)
    # Classes with no heading, whose boxes stay upright when an image is turned.
    round_classes: tuple[str, ...] = ()
    # The range of enlargement, in place of the recipe's.
    scales: Range | None = None
    # The share to hold out, in place of `DatasetOptions.val_share`.
    val_share: ValShare | None = None
    # Aims crops at what the starting model wrongly reports here.
    mine_false_alarms: bool = False
    # The usual length of a class, from which an image with no known resolution gets an estimate.
    reference_lengths_m: dict[str, Positive] = Field(default_factory=dict)
