"""What a user may choose about how a data set is read."""

from skewbox.model.config import Record


class Reading(Record):
    """None takes the default."""

    split: str | None = None
    val_split: str | None = None
    # The share of the training data that is held out.
    val_share: float | None = None
    # For GIS layers: the attribute that holds the class, or one class for every object.
    class_field: str | None = None
    class_name: str | None = None
