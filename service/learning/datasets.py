"""A labelled data set on disk, and its splits as images with their labels."""

import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from shapely import Geometry

from skewbox.model.data.labels import Dropped, LabelFile, class_key, match_classes, read_yaml
from skewbox.model.data.layout import UNSPLIT
from skewbox.model.data.reading import Reading, SetOptions
from skewbox.model.errors import DataError
from skewbox.service.learning.formats import recognise
from skewbox.service.learning.ground import Frame, polygons_of, read_frame
from skewbox.service.learning.yaml_files import validated

OPTIONS_FILE = "skewbox.yaml"
# The first that a data set has is used.
TRAINING_SPLITS, SCORING_SPLITS = ("train", "trainval", UNSPLIT), ("val", UNSPLIT, "test")


@dataclass(frozen=True)
class Sample:
    path: Path
    frame: Frame
    labels: LabelFile

    @property
    def stated_gsd(self) -> float | None:
        """Metres a pixel by the labels, for an image that has no location to say."""
        return self.frame.gsd if self.frame.footprint is None else None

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
    options: SetOptions = field(default_factory=SetOptions)

    def __iter__(self) -> Iterator[Sample]:
        return iter(self.samples)

    def counts(self) -> Counter[str]:
        return class_counts([self])

    def labels_class(self, name: str) -> bool:
        """Whether every object of a class is labelled, so that everything else is not one."""
        stated = self.options.classes
        return stated == "all" or bool(match_classes([name], stated or ()))


def class_counts(splits: Sequence[Split]) -> Counter[str]:
    """The objects that are not difficult, under each class's commonest spelling."""
    written = Counter(name for own in splits for item in own for name in item.labels.clear_names)
    spellings: dict[str, str] = {}
    counts: Counter[str] = Counter()
    for name, count in written.most_common():
        counts[spellings.setdefault(class_key(name), name)] += count
    return counts


class Dataset:
    def __init__(self, path: Path, reading: Reading, changes: SetOptions | None = None) -> None:
        """The fields that were set in `changes` replace those of the set's own `skewbox.yaml`."""
        self.path, self._frame_of = path, functools.cache(read_frame)
        self.layout = recognise(path, reading, self._frame_of)
        self.options = _read_options(path)
        if changes is not None:
            self.options = self.options.model_copy(update=changes.model_dump(exclude_unset=True))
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
            if frame.metres is None and labels.gsd:
                frame = replace(frame, metres=np.full(2, labels.gsd))
            dropped += labels.dropped
            if labels.area is not None and labels.area.is_empty:
                dropped.append(Dropped(str(path), "images outside every labelled area"))
            else:
                samples.append(Sample(path, frame, labels))
        if not samples:
            raise DataError(f"no labelled area of {self.path} lies on an image")
        options = self.options
        if options.classes is None:
            named = sorted({name for sample in samples for name in sample.labels.names})
            options = options.model_copy(update={"classes": tuple(named) or "all"})
        return Split(self._name(split), samples, list(dict.fromkeys(dropped)), options)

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


def _read_options(data: Path) -> SetOptions:
    """From the nearest `skewbox.yaml`: in the set's folder, or in the one above a split's."""
    folder = data.resolve() if data.is_dir() else data.resolve().parent
    is_part = folder.name.lower() in ("train", "val", "test", "annotations", "labels")
    for place in (folder, folder.parent) if is_part else (folder,):
        if (path := place / OPTIONS_FILE).is_file():
            return validated(SetOptions, read_yaml(path), path)
    return SetOptions()


def _fit(labels: LabelFile, frame: Frame) -> LabelFile:
    if labels.area is not None:
        area = polygons_of(labels.area & frame.outline)
        return labels.within(area, "outside the labelled area")
    centres = labels.boxes[:, :2]
    outside = np.logical_or(*((centres < 0) | (centres > frame.size)).T)
    if outside.any():
        outside[outside] = [not own.intersects(frame.outline) for own in labels.polygons[outside]]
    return labels.without(outside, "outside the image")
