"""What a data set holds, and what was left out of it, in words."""

from collections import defaultdict
from collections.abc import Iterable

from skewbox.model.data.labels import Dropped
from skewbox.service.learning.datasets import Dataset, Split


def describe_dataset(dataset: Dataset) -> list[str]:
    layout = dataset.layout
    splits = ", ".join(
        f"{len(own):,} in {name or 'no split'}" for name, own in layout.splits.items()
    )
    return [f"{dataset.path}: {layout.format}. Images: {splits}", *_listed(layout.dropped)]


def describe_split(role: str, split: Split) -> list[str]:
    counts = ", ".join(f"{count:,} {name}" for name, count in split.counts().most_common())
    notes = {
        "difficult objects": sum(int(sample.labels.difficult.sum()) for sample in split),
        "images with no object": sum(not sample.labels.names for sample in split),
        "images used in part": sum(s.area.area < s.frame.outline.area - 1 for s in split),
    }
    extra = "".join(f"; {name}: {count:,}" for name, count in notes.items() if count)
    heading = f"{role} ({split.name}): {len(split.samples):,} images with"
    return [f"{heading} {counts or 'no objects'}{extra}", *_listed(split.dropped)]


def _listed(dropped: Iterable[Dropped]) -> list[str]:
    places = defaultdict(list)
    for place, reason in dropped:
        places[reason].append(f"  {place}")
    return [line for why, own in places.items() for line in (f"Dropped {len(own):,} {why}:", *own)]
