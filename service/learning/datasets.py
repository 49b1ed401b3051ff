"""A labelled data set on disk, and its splits as images with their labels."""

import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from shapely import Geometry

from skewbox.model.data.labels import Dropped, LabelFile, class_key
from skewbox.model.data.layout import UNSPLIT
from skewbox.model.data.reading import Reading
from skewbox.model.errors import DataError
from skewbox.service.learning.formats import recognise
from skewbox.service.learning.ground import Frame, polygons_of, read_frame

# The first that a data set has is used.
TRAINING_SPLITS, SCORING_SPLITS = ("train", "trainval", UNSPLIT), ("val", UNSPLIT, "test")


@dataclass(frozen=True)
class Sample:
    path: Path
    frame: Frame
    labels: LabelFile

    @property
    def area(self) -> Geometry:
        """The pixels that were labelled."""
        return self.frame.outline if self.labels.area is None else self.labels.area


@dataclass(frozen=True)
class Split:
    # Enough to recognise it on a card, without the rest of its owner's path.
    name: str
    samples: list[Sample]
    dropped: list[Dropped] = field(default_factory=list)

    def __iter__(self) -> Iterator[Sample]:
        return iter(self.samples)

    def counts(self) -> Counter[str]:
        """Of the objects that are not difficult, under each class's commonest spelling."""
        written = Counter(name for sample in self for name in sample.labels.clear_names)
        spellings: dict[str, str] = {}
        counts: Counter[str] = Counter()
        for name, count in written.most_common():
            counts[spellings.setdefault(class_key(name), name)] += count
        return counts


class Dataset:
    def __init__(self, path: Path, reading: Reading) -> None:
        self.path, self._frame_of = path, functools.cache(read_frame)
        self.layout = recognise(path, reading, self._frame_of)
        self._splits = splits = dict(self.layout.splits)
        # Published results train on both, but few data sets list them together.
        if "train" in splits and "val" in splits:
            splits.setdefault("trainval", splits["train"] | splits["val"])
        if (reading.class_field or reading.class_name) and not self.layout.format.startswith("GIS"):
            raise DataError(f"--class-field and --class-name are for GIS layers, unlike {path}")

    def find_split(self, asked: str | None, defaults: Sequence[str]) -> str:
        splits = self._splits
        found = next((name for name in ([asked] if asked else defaults) if name in splits), None)
        if found is None:
            names = ", ".join(filter(None, splits))
            raise DataError(
                f"{self.path} has no {asked or defaults[0]} split; "
                + (f"choose among {names} with --split" if names else "it is not divided")
            )
        return found

    def has_labels(self, split: str) -> bool:
        return any(self._splits.get(split, {}).values())

    def read(self, split: str, *, as_written: bool = False) -> Split:
        """`as_written` keeps even the labels that lie outside their image."""
        samples, dropped = [], []
        for path, reader in self._splits[split].items():
            if reader is None:
                raise DataError(
                    f"{path} has no labels: {self.layout.remedy.format(stem=path.stem)}"
                )
            frame = self._frame_of(path)
            labels = reader(frame.size) if as_written else _fit(reader(frame.size), frame)
            dropped += labels.dropped
            if labels.area is not None and labels.area.is_empty:
                dropped.append(Dropped(str(path), "images outside every labelled area"))
            else:
                samples.append(Sample(path, frame, labels))
        if not samples:
            raise DataError(f"no labelled area of {self.path} lies on an image")
        return Split(self._name(split), samples, list(dict.fromkeys(dropped)))

    def read_images(self, split: str) -> Split:
        empty = LabelFile.of([])
        samples = [Sample(path, self._frame_of(path), empty) for path in self._splits[split]]
        return Split(self._name(split), samples)

    def _name(self, split: str) -> str:
        folder = self.path.resolve() if self.path.is_dir() else self.path.resolve().parent
        if split != UNSPLIT:
            return f"{folder.name}/{split}"
        is_split = folder.name in ("train", "val", "test")
        return f"{folder.parent.name}/{folder.name}" if is_split else folder.name


def _fit(labels: LabelFile, frame: Frame) -> LabelFile:
    if labels.area is not None:
        area = polygons_of(labels.area & frame.outline)
        return labels.within(area, "outside the labelled area")
    centres = labels.boxes[:, :2]
    outside = np.logical_or(*((centres < 0) | (centres > frame.size)).T)
    if outside.any():
        outside[outside] = [not own.intersects(frame.outline) for own in labels.polygons[outside]]
    return labels.without(outside, "outside the image")
