"""Makes a validation split that shares no ground with training, and describes splits in words."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import shapely

from skewbox.model.data.samples import class_key
from skewbox.model.errors import DataError
from skewbox.model.structures.boxes import Floats
from skewbox.service.datasets.dataset import Dataset, Sample, Split
from skewbox.service.datasets.labels import Dropped
from skewbox.service.datasets.rasters import open_ground_transform
from skewbox.service.geo.geometry import polygons_of, touching, unwrap

DEFAULT_SHARE = 0.15
# The end of the name of a split that was held out.
HELD_OUT = ", held-out part"
# With fewer objects, a score would mean little and training needs them all.
MIN_OBJECTS = 10
# The names that DOTA's tools give a scene's tiles, and Roboflow an image's augmented copies.
_DERIVED = re.compile(r"__[\d.]+__\d+___\d+$|\.rf\.[0-9a-f]{32}$")

Group = list[Sample]


def hold_out(data: Split, share: float, seed: int) -> tuple[Split, Split | None]:
    """Takes whole groups of overlapping images, or where those are too large, a strip of one."""
    totals = _counts(data.samples)
    if share == 0 or totals.total() < MIN_OBJECTS:
        return data, None
    rng = np.random.default_rng(seed)
    groups = _overlapping_groups(data.samples)
    pixels = sum(sample.area.area for sample in data)
    kept: list[Group] = []
    held: Group = []
    taken: Counter[str] = Counter()
    weight = 0.0
    for group in (groups[i] for i in rng.permutation(len(groups))):
        counts = _counts(group)
        own = (counts.total() / totals.total() + sum(s.area.area for s in group) / pixels) / 2
        leaves_enough = all(
            taken[n] + counts[n] <= max(0.5, 1.5 * share) * totals[n] for n in counts
        )
        if weight < share and weight + own < 1.5 * share and leaves_enough:
            held, taken, weight = held + group, taken + counts, weight + own
        else:
            kept.append(group)
    if taken.total() < share * totals.total() / 3:
        largest = max(kept, key=lambda group: _counts(group).total())
        others = [sample for group in kept if group is not largest for sample in group]
        wanted = min(0.5, (share * totals.total() - taken.total()) / _counts(largest).total())
        for rest, strip in _cuts(largest, wanted, rng):
            if _counts(strip) and _counts(others + rest).keys() == totals.keys():
                kept, held = [others + rest], held + strip
                break
    if not _counts(held):
        return data, None
    training = sorted((sample for group in kept for sample in group), key=lambda s: s.path)
    validation = sorted(held, key=lambda sample: sample.path)
    name = data.name + HELD_OUT
    return replace(data, samples=training), Split(name, validation, options=data.options)


def shared_ground(training: Split, validation: Split) -> list[Sample]:
    """The validation images that overlap a training image. The same pixels are refused."""
    trained = {sample.path.resolve(): sample for sample in training}
    for sample in validation:
        if (twin := trained.get(sample.path.resolve())) and (twin.area & sample.area).area > 0:
            raise DataError(f"{sample.path} is in both the training and the validation data")
    tree = shapely.STRtree([sample.raster.footprint for sample in training])
    return [s for s in validation if s.raster.footprint and len(touching(tree, s.raster.footprint))]


def _counts(samples: Sequence[Sample]) -> Counter[str]:
    written = Counter(name for sample in samples for name in sample.labels.clear_names)
    return sum((Counter({class_key(name): count}) for name, count in written.items()), Counter())


def _overlapping_groups(samples: Sequence[Sample]) -> list[Group]:
    tree = shapely.STRtree([sample.raster.footprint for sample in samples])
    groups: dict[int | str, Group] = defaultdict(list)
    seen = set()
    for first, sample in enumerate(samples):
        if sample.raster.footprint is None:
            scene, is_derived = _DERIVED.subn("", sample.path.stem)
            groups[scene if is_derived else first].append(sample)
        elif first not in seen:
            seen.add(first)
            members = [first]
            for member in members:
                found = set(touching(tree, samples[member].raster.footprint).tolist()) - seen
                seen |= found
                members += sorted(found)
            groups[first] = [samples[member] for member in members]
    return list(groups.values())


def _cuts(group: Group, share: float, rng: np.random.Generator) -> Iterator[tuple[Group, Group]]:
    """The rest, and a strip with `share` of the objects, along each of the four sides in turn."""
    is_located = group[0].raster.footprint is not None
    centres = np.concatenate([_centres(sample) for sample in group])
    if len(centres) < 2 or not (is_located or len(group) == 1):
        return
    outlines = shapely.get_coordinates([s.raster.footprint or s.raster.outline for s in group])
    if is_located:
        centres, outlines = (unwrap(points, outlines[0, 0]) for points in (centres, outlines))
    margin = np.ptp(outlines, axis=0) / 10
    extent = np.concatenate([outlines.min(axis=0) - margin, outlines.max(axis=0) + margin])
    count = max(1, round(share * len(centres)))
    for side in rng.permutation(4):
        # Moving a low edge inward leaves the strip at the high end.
        inward = np.sort(centres[:, side % 2])[:: 1 if side > 1 else -1]
        edges = extent.copy()
        edges[side] = inward[count - 1 : count + 1].mean()
        parts = [_part_in(sample, shapely.box(*edges)) for sample in group]
        rests = [sample.area - part for sample, part in zip(group, parts, strict=True)]
        yield _narrowed(group, rests), _narrowed(group, parts)


def _centres(sample: Sample) -> Floats:
    centres = sample.labels.boxes[~sample.labels.difficult, :2]
    if sample.raster.footprint is None:
        return centres
    with open_ground_transform(sample.path) as ground:
        return ground.from_pixels(centres)


def _part_in(sample: Sample, strip: shapely.Geometry) -> shapely.Geometry:
    if sample.raster.footprint is None:
        return sample.area & strip
    with open_ground_transform(sample.path) as ground:
        return sample.area & ground.part_in(strip)


def _narrowed(group: Group, areas: Sequence[shapely.Geometry]) -> Group:
    return [
        replace(sample, labels=sample.labels.within(polygons_of(area)))
        for sample, area in zip(group, areas, strict=True)
        if area.area >= 1
    ]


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
        "images used in part": sum(s.area.area < s.raster.outline.area - 1 for s in split),
    }
    extra = "".join(f"; {name}: {count:,}" for name, count in notes.items() if count)
    heading = f"{role} ({split.name}): {len(split.samples):,} images with"
    return [f"{heading} {counts or 'no objects'}{extra}", *_listed(split.dropped)]


def _listed(dropped: Iterable[Dropped]) -> list[str]:
    places = defaultdict(list)
    for place, reason in dropped:
        places[reason].append(f"  {place}")
    return [line for why, own in places.items() for line in (f"Dropped {len(own):,} {why}:", *own)]
