"""A labelled data set on disk: its format, its options, and its splits as images with labels."""

import functools
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from shapely import Geometry

from skewbox.model.data.options import DatasetOptions, SetOptions
from skewbox.model.data.samples import class_key, match_classes
from skewbox.model.errors import DataError
from skewbox.service.core.parsing import validated
from skewbox.service.datasets.coco import coco_layout, is_coco, read_json
from skewbox.service.datasets.dota import read_label_file
from skewbox.service.datasets.gis import LAYER_SUFFIXES, gis_layout, is_geojson
from skewbox.service.datasets.labelme import is_labelme, read_labelme
from skewbox.service.datasets.labels import Dropped, LabelFile, read_lines, read_yaml
from skewbox.service.datasets.layout import UNSPLIT, Folder, Layout, by_key, pair_by_name
from skewbox.service.datasets.rasters import RasterInfo, read_raster_info
from skewbox.service.datasets.xml import read_xml_labels, xml_format
from skewbox.service.datasets.yolo import listed_classes_layout, read_settings, yolo_layout
from skewbox.service.geo.geometry import polygons_of

_DOTA_FOLDER = re.compile(r"labeltxt.*|annfiles", re.IGNORECASE)
_YAML_SUFFIXES = (".yaml", ".yml")
_REMEDY = (
    "give images/ and labelTxt/ (DOTA), XML files (DIOR-R, HRSC2016, roLabelImg, CVAT), a "
    "data.yaml (YOLO-OBB), COCO's or X-AnyLabeling's JSON, or GeoTIFFs with GeoJSON or a GeoPackage"
)

OPTIONS_FILE = "skewbox.yaml"
# The first that a data set has is used.
TRAINING_SPLITS, SCORING_SPLITS = ("train", "trainval", UNSPLIT), ("val", UNSPLIT, "test")


def recognise(data: Path, options: DatasetOptions, info_of: Callable[[Path], RasterInfo]) -> Layout:
    """Finds a data set's format and files.

    `data` is a folder, or the one file that labels the images around it.
    """
    if not data.exists():
        raise DataError(f"{data} does not exist; {_REMEDY}")
    is_apart = data.parent.name.lower() in ("annotations", "labels")
    folder = Folder(data if data.is_dir() else data.parents[is_apart])

    def files(*suffixes: str) -> list[Path]:
        return (
            folder.files(*suffixes) if data.is_dir() else [data] * (data.suffix.lower() in suffixes)
        )

    def dota(paths: list[Path]) -> Layout:
        return pair_by_name(folder, "DOTA", paths, lambda path, size: read_label_file(path))

    if own := [path for path in files(".txt") if folder.is_in(path, _DOTA_FOLDER)]:
        return dota(own)
    if layout := _yolo(files(*_YAML_SUFFIXES)):
        return layout
    images = folder.images()
    if not images:
        raise DataError(f"{folder.root} holds no images; {_REMEDY}")
    stems = {image.stem for image in images}
    # Vendors put metadata beside an image under its name, so the content must decide.
    if (own := [p for p in files(".xml") if p.stem in stems]) and (name := xml_format(own[0])):
        return pair_by_name(folder, name, files(".xml"), read_xml_labels)
    contents = {path: read_json(path) for path in files(".json")}
    if coco := {path: content for path, content in contents.items() if is_coco(content)}:
        return coco_layout(folder, coco)
    if own := [path for path, content in contents.items() if is_labelme(content)]:
        return pair_by_name(folder, "LabelMe", own, read_labelme)
    if layers := files(*LAYER_SUFFIXES) + [p for p, own in contents.items() if is_geojson(own)]:
        return gis_layout(
            folder, layers, info_of, class_field=options.class_field, class_name=options.class_name
        )
    if data.is_file():
        raise DataError(f"{data} is not a file of labels for a whole data set; {_REMEDY}")
    if layout := _part_of_yolo(data):
        return layout
    if (data / "classes.txt").is_file() and (data / "labels").is_dir() and not _has_dota(data):
        return listed_classes_layout(folder, data / "classes.txt")
    if any(path.stem in stems for path in files(".txt")):
        return dota(files(".txt"))
    splits = by_key(images, folder.split_of)
    return Layout("no labels", {name: dict.fromkeys(own) for name, own in splits.items()}, _REMEDY)


def _has_dota(data: Path) -> bool:
    """Says whether the first line in `labels/` holds a word, as DOTA's do and YOLO's do not."""
    lines = (
        line for path in (data / "labels").rglob("*.txt") for line in read_lines(path).values()
    )
    return bool(re.search(r"[^-+\d\s.e]", next(lines, "")))


def _yolo(paths: list[Path]) -> Layout | None:
    described = {path: own for path in paths if (own := read_settings(path)) is not None}
    usual = [path for path in described if path.stem == "data"] or list(described)
    if len(usual) > 1:
        raise DataError(f"both {usual[0]} and {usual[1]} describe data; name one with --data")
    return yolo_layout(usual[0], described[usual[0]]) if usual else None


def _part_of_yolo(data: Path) -> Layout | None:
    """Reads a folder such as `images/val`, below the one that has the `data.yaml`."""
    inside = data.resolve()
    if "images" not in inside.parts[-2:] and not (inside / "labels").is_dir():
        return None
    layout = _yolo([p / "data.yaml" for p in inside.parents[:2] if (p / "data.yaml").is_file()][:1])
    if layout is None:
        return None
    readers = {
        image: reader
        for own in layout.splits.values()
        for image, reader in own.items()
        if inside in image.parents
    }
    return replace(layout, splits={"": readers}, missing={}) if readers else None


@dataclass(frozen=True)
class Sample:
    path: Path
    raster: RasterInfo
    labels: LabelFile

    @property
    def stated_gsd(self) -> float | None:
        """Metres a pixel by the labels, for an image that has no location to say."""
        return self.raster.gsd if self.raster.footprint is None else None

    @property
    def area(self) -> Geometry:
        """The pixels that were labelled."""
        return self.raster.outline if self.labels.area is None else self.labels.area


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
    def __init__(
        self, path: Path, options: DatasetOptions, changes: SetOptions | None = None
    ) -> None:
        """The fields that were set in `changes` replace those of the set's own `skewbox.yaml`."""
        self.path, self._info_of = path, functools.cache(read_raster_info)
        self.layout = recognise(path, options, self._info_of)
        self._reading, self.options = options, _read_options(path)
        if changes is not None:
            self.options = self.options.model_copy(update=changes.model_dump(exclude_unset=True))
        self._splits = splits = dict(self.layout.splits)
        # Published results train on both, but few data sets list them together.
        if "train" in splits and "val" in splits:
            splits.setdefault("trainval", splits["train"] | splits["val"])
        if (options.class_field or options.class_name) and not self.layout.format.startswith("GIS"):
            raise DataError(f"--class-field and --class-name are for GIS layers, unlike {path}")

    def find_split(self, asked: str | None, defaults: Sequence[str]) -> str:
        splits = self._splits
        known = splits.keys() | self.layout.missing.keys()
        found = next((name for name in ([asked] if asked else defaults) if name in known), None)
        if found is not None and found not in splits:
            raise DataError(self.layout.missing[found])
        if found is None:
            names = ", ".join(filter(None, splits))
            raise DataError(
                f"{self.path} has no {asked or defaults[0]} split; "
                + (f"choose among {names} with --split" if names else "it is not divided")
            )
        return found

    def has_labels(self, split: str) -> bool:
        return any(self._splits.get(split, {}).values())

    def read(self, split: str) -> Split:
        samples, dropped = [], []
        for path, reader in self._splits[split].items():
            if reader is None:
                raise DataError(
                    f"{path} has no labels: {self.layout.remedy.format(stem=path.stem)}"
                )
            raster = self._info_of(path)
            labels = (
                reader(raster.size)
                if self._reading.as_stored
                else _fit(reader(raster.size), raster)
            )
            if self._reading.as_stored:
                raster = replace(raster, metres=None)
            elif raster.metres is None and labels.gsd and self._reading.gsd_lines:
                raster = replace(raster, metres=np.full(2, labels.gsd))
            dropped += labels.dropped
            if labels.area is not None and labels.area.is_empty:
                dropped.append(Dropped(str(path), "images outside every labelled area"))
            else:
                samples.append(Sample(path, raster, labels))
        if not samples:
            raise DataError(f"no labelled area of {self.path} lies on an image")
        options = self.options
        if options.classes is None:
            named = sorted({name for sample in samples for name in sample.labels.names})
            options = options.model_copy(update={"classes": tuple(named) or "all"})
        return Split(self._name(split), samples, list(dict.fromkeys(dropped)), options)

    def read_images(self, split: str) -> Split:
        empty = LabelFile.of([])
        samples = [Sample(path, self._info_of(path), empty) for path in self._splits[split]]
        return Split(self._name(split), samples)

    def _name(self, split: str) -> str:
        folder = self.path.resolve() if self.path.is_dir() else self.path.resolve().parent
        if split != UNSPLIT:
            return f"{folder.name}/{split}"
        is_split = folder.name in ("train", "val", "test")
        return f"{folder.parent.name}/{folder.name}" if is_split else folder.name


def _read_options(data: Path) -> SetOptions:
    """Reads the nearest `skewbox.yaml`: in the set's folder, or in the one above a split's."""
    folder = data.resolve() if data.is_dir() else data.resolve().parent
    is_part = folder.name.lower() in ("train", "val", "test", "annotations", "labels")
    for place in (folder, folder.parent) if is_part else (folder,):
        if (path := place / OPTIONS_FILE).is_file():
            return validated(SetOptions, read_yaml(path), path)
    return SetOptions()


def _fit(labels: LabelFile, raster: RasterInfo) -> LabelFile:
    if labels.area is not None:
        area = polygons_of(labels.area & raster.outline)
        return labels.within(area, "outside the labelled area")
    centres = labels.boxes[:, :2]
    outside = np.logical_or(*((centres < 0) | (centres > raster.size)).T)
    if outside.any():
        outside[outside] = [not own.intersects(raster.outline) for own in labels.polygons[outside]]
    return labels.without(outside, "outside the image")
