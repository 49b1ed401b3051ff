"""What a batch of inputs adds up to, and the comparison of its inputs once all are done."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from pydantic import BaseModel

from skewbox.service.batch.mosaic import Edit, plan_mosaic
from skewbox.service.geo.geometry import overlapping
from skewbox.service.geo.georeferencing import PIXEL_CRS
from skewbox.service.inference.results import Metadata, SceneResult

_MAX_NOTES, _OVERLAPS_NAMED = 20, 3

Load = Callable[[int], SceneResult]


class Note(BaseModel):
    """A warning that some inputs share."""

    first: str
    count: int = 0


class Summary(BaseModel):
    """The totals of a batch. It is small, however many inputs there are."""

    total: int = 0
    successful: int = 0
    failed: int = 0
    counts: dict[str, int] = {}
    # The coordinate system of the located inputs, and how many have no location.
    crs: str | None = None
    unlocated: int = 0
    backends: list[str] = []
    # The inputs' own warnings, and those about the batch as a whole.
    notes: dict[str, Note] = {}
    warnings: list[str] = []

    def add(self, name: str, metadata: Metadata) -> None:
        """Counts an input that succeeded."""
        self.successful += 1
        self.add_counts(metadata.counts)
        if metadata.crs == PIXEL_CRS:
            self.unlocated += 1
        else:
            self.crs = metadata.crs
        if metadata.backend not in self.backends:
            self.backends.append(metadata.backend)
        for text in metadata.warnings:
            if text not in self.notes and len(self.notes) >= _MAX_NOTES:
                text = "There are further warnings; see each input's."
            self.notes.setdefault(text, Note(first=name)).count += 1

    def add_counts(self, counts: Mapping[str, int]) -> None:
        self.counts = dict(Counter(self.counts) + Counter(counts))

    def compare_inputs(
        self,
        footprints: Mapping[int, bytes],
        load: Load,
        name_of: Callable[[int], str],
        *,
        mosaic: bool,
        option: str,
    ) -> Iterator[tuple[int, SceneResult]]:
        """Plans a mosaic's merging, or warns of inputs that overlap and names `option`.

        Iterating then gives each result that changes, and corrects the counts.
        """
        if mosaic and (unplaced := self.successful - len(footprints)):
            self.warnings.append(f"{unplaced} of the inputs have no location, so were not merged.")
        if not mosaic and (indices := overlapping(footprints)):
            names = ", ".join(map(name_of, indices[:_OVERLAPS_NAMED]))
            self.warnings.append(
                f"{len(indices)} inputs overlap on the ground, such as {names}, so an object may "
                f"be counted in each. If they are one mosaic and not a time series, use {option}."
            )
        return self._apply(plan_mosaic(footprints, load) if mosaic else {}, load)

    def _apply(self, edits: Mapping[int, Edit], load: Load) -> Iterator[tuple[int, SceneResult]]:
        for index, edit in edits.items():
            before = load(index)
            after = edit.apply(before)
            self.add_counts(after.metadata.counts)
            self.add_counts({name: -count for name, count in before.metadata.counts.items()})
            yield index, after

    def file_warnings(self, for_pixels: str) -> list[str]:
        """Lists what limits one file of all the results. `for_pixels` says how to get those."""
        warnings = list(self.warnings)
        if self.failed:
            warnings.append(f"{self.failed} of {self.total} inputs failed, and have no results.")
        if self.crs and self.unlocated:
            warnings.append(
                f"{self.unlocated} of the inputs have no location, so their objects have no "
                f"geometry beside the others. {for_pixels}"
            )
        return warnings

    def input_warnings(self) -> list[str]:
        return [
            f"{note.first}{f' and {note.count - 1} more' if note.count > 1 else ''}: {text}"
            for text, note in self.notes.items()
        ]

    def file_metadata(self, empty_crs: str, for_pixels: str) -> dict[str, Any]:
        """Makes the metadata of one file of all the results. With none, it is in `empty_crs`."""
        return {
            "crs": self.crs or (PIXEL_CRS if self.unlocated else empty_crs),
            "backend": "+".join(self.backends),
            "images": self.successful,
            "counts": self.counts,
            "warnings": self.file_warnings(for_pixels) + self.input_warnings(),
        }
