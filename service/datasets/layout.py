"""Where a data set keeps its images and labels, and which split each belongs to."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from urllib.parse import unquote

from skewbox.model.errors import DataError
from skewbox.model.store.card import CARD_FILE
from skewbox.service.datasets.labels import Dropped, LabelFile, Size, read_lines
from skewbox.service.io.sources import IMAGE_SUFFIXES

# The split of an image that is in none.
UNSPLIT = ""

_SPLIT = re.compile(r"(?<![a-z])(trainval|train|val|test)(?:ing|id|idation)?(?![a-z])")
_IMAGE_FOLDER = re.compile(r"images|allimages|jpegimages.*", re.IGNORECASE)
# DOTA and DIOR come with upright boxes too, under the same file names.
_UPRIGHT_FOLDER = re.compile(r".*(hbb|horizontal|task2).*", re.IGNORECASE)

Reader = Callable[[Size], LabelFile]


@dataclass(frozen=True)
class Layout:
    format: str
    # Each split's images, with None for one that has no labels.
    splits: dict[str, dict[Path, Reader | None]]
    # What would give an image labels. `{stem}` stands for its name.
    remedy: str
    dropped: list[Dropped] = field(default_factory=list)
    # For each split that the data set names but lacks, the error for whoever wants it.
    missing: dict[str, str] = field(default_factory=dict)


class Folder:
    """The files under `root`, other than hidden ones and those of models."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._by_suffix: dict[str, list[Path]] = defaultdict(list)
        for parent, folders, names in os.walk(root, followlinks=True):
            if parent != str(root) and {CARD_FILE, "checkpoint.pt"}.intersection(names):
                folders[:] = names[:] = []
            folders[:] = [name for name in folders if not name.startswith((".", "__MACOSX"))]
            for path in (Path(parent, name) for name in names if not name.startswith(".")):
                self._by_suffix[path.suffix.lower()].append(path)

    def files(self, *suffixes: str) -> list[Path]:
        return sorted(path for suffix in suffixes for path in self._by_suffix[suffix])

    def images(self) -> list[Path]:
        """Where there is a folder for images, pictures elsewhere are masks or previews."""
        pictures = self.files(*IMAGE_SUFFIXES)
        return [path for path in pictures if self.is_in(path, _IMAGE_FOLDER)] or pictures

    def folders_of(self, path: Path) -> tuple[str, ...]:
        return path.parts[len(self.root.parts) : -1]

    def is_in(self, path: Path, folder_name: re.Pattern[str]) -> bool:
        return any(map(folder_name.fullmatch, self.folders_of(path)))

    def split_of(self, path: Path) -> str:
        return split_named(*self.folders_of(path))

    def nearest(self, path: Path, candidates: Sequence[Path], split: str) -> Path | None:
        """The file that goes with `path`, among several of the right name."""
        if len(candidates) < 2:
            return next(iter(candidates), None)

        def closeness(other: Path) -> tuple[bool, int, int]:
            shared = len(set(path.parents) & set(other.parents))
            return self.split_of(other) == split, shared, -len(other.parts)

        first, second, *_ = sorted(candidates, key=closeness, reverse=True)
        if closeness(first) == closeness(second):
            raise DataError(f"{path} could go with {first} or with {second}; move one away")
        return first


def split_named(*names: str) -> str:
    """The first split that one of `names` mentions, as `train2017` and `Validation` do."""
    found = _SPLIT.search("/".join(names).lower())
    return found[1] if found else UNSPLIT


def plain_stem(path: Path) -> str:
    """A file's stem without the percent escapes of Label Studio, or the split accents of macOS."""
    return unicodedata.normalize("NFC", unquote(path.stem))


def by_key(paths: Iterable[Path], key: Callable[[Path], str]) -> dict[str, list[Path]]:
    groups = defaultdict(list)
    for path in paths:
        groups[key(path)].append(path)
    return groups


def pair_by_name(
    folder: Folder, name: str, files: Sequence[Path], read: Callable[[Path, Size], LabelFile]
) -> Layout:
    """Pairs each image with the label file of the same name."""
    oriented = [path for path in files if not folder.is_in(path, _UPRIGHT_FOLDER)] or files
    named, images = by_key(oriented, plain_stem), folder.images()

    def reader(image: Path) -> Reader | None:
        split = folder.split_of(image)
        # Two splits may use the same names for different images.
        own = [
            path
            for path in named.get(plain_stem(image), ())
            if _agree(split, folder.split_of(path))
        ]
        path = folder.nearest(image, [p for p in own if p.stem == image.stem] or own, split)
        return partial(read, path) if path else None

    splits = _listed_splits(folder, images) or by_key(images, folder.split_of)
    stems = set(map(plain_stem, images))
    label_folders = {path.parent for path in oriented if plain_stem(path) in stems}
    orphans = [p for p in oriented if plain_stem(p) not in stems and p.parent in label_folders]
    return Layout(
        name,
        {split: {image: reader(image) for image in own} for split, own in splits.items()},
        f"add {{stem}}{files[0].suffix} to the label files, with no objects if it shows none",
        [Dropped(str(path), "with no image") for path in orphans],
    )


def _agree(first: str, second: str) -> bool:
    return first in second or second in first


def _listed_splits(folder: Folder, images: Sequence[Path]) -> dict[str, list[Path]]:
    """Splits by the lists in `ImageSets/`. HRSC2016 has each image twice, and either will do."""
    named, splits = by_key(images, lambda path: path.stem), {}
    for path in folder.files(".txt"):
        is_list = path.parent.name in ("ImageSets", "Main")
        if is_list and path.stem in ("train", "val", "trainval", "test"):
            lines = read_lines(path).values()
            # DIOR's test images are a download of their own.
            if missing := [stem for stem in lines if stem not in named]:
                if len(missing) == len(lines):
                    continue
                raise DataError(f"{path} lists {missing[0]!r}, but there is no such image")
            splits[path.stem] = [named[stem][0] for stem in lines]
    return splits
