"""A job's detections as one file, read from the store an input at a time."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from skewbox.service.jobs.database import Database
from skewbox.service.jobs.errors import ConflictError
from skewbox.service.jobs.packing import unpack
from skewbox.service.jobs.records import State
from skewbox.service.jobs.store import answer_of
from skewbox.service.scene.errors import OptionError
from skewbox.service.scene.features import PIXEL_CRS, Features
from skewbox.service.scene.formats import check_format, write_answers
from skewbox.service.scene.location import LONGITUDE_LATITUDE
from skewbox.service.scene.pipeline import Answer


def warnings_of(state: State) -> list[str]:
    warnings = list(state.warnings)
    if state.failed:
        warnings.append(f"{state.failed} of {state.total} inputs failed, and have no results.")
    if state.crs and state.unlocated:
        warnings.append(
            f"{state.unlocated} of the inputs have no location, so their objects have no geometry "
            "in the job's results. ?input=N gives one's in pixels."
        )
    for text, note in state.notes.items():
        others = f" and {note.count - 1} more" if note.count > 1 else ""
        warnings.append(f"{note.first}{others}: {text}")
    return warnings


@dataclass(frozen=True)
class Sieve:
    """Which of the stored objects to give."""

    min_score: float | None = None
    classes: tuple[str, ...] | None = None

    def __bool__(self) -> bool:
        return self.min_score is not None or self.classes is not None

    def apply(self, answer: Answer) -> Answer:
        if not self:
            return answer
        if unknown := [name for name in self.classes or () if name not in answer.classes]:
            raise OptionError(
                f"classes: the job has no class {unknown[0]!r}; it has {', '.join(answer.classes)}"
            )
        features, found = answer.features, answer.features.detections
        min_score = max(self.min_score or 0, answer.metadata.min_score)
        wanted = np.isin(answer.classes, self.classes or answer.classes)
        kept = wanted[found.labels] & (found.scores >= (self.min_score or 0))
        columns = features.outlines, features.lengths, features.widths, features.azimuths
        totals = np.bincount(found.labels[kept]).tolist()
        counts = {name: n for name, n in zip(answer.classes, totals, strict=False) if n}
        return replace(
            answer,
            features=Features(found[kept], *(column[kept] for column in columns)),
            metadata=answer.metadata.model_copy(update={"min_score": min_score, "counts": counts}),
        )


_ALL = Sieve()


class Results:
    """Of all inputs, or of the one at `index`. Whatever can be refused is refused here."""

    def __init__(
        self, database: Database, job: str, name: str | None, index: int | None, sieve: Sieve = _ALL
    ) -> None:
        self._database, order, state = database, database.order(), database.state()
        self.format, self._sieve = name or order.options.format, sieve
        if not state.finished and (index is None or order.mosaic):
            raise ConflictError(
                f"job {job} has not finished; ask again once it is successful or failed"
            )
        if index is None:
            self._entries = database.successful()
            empty = order.options.crs or LONGITUDE_LATITUDE
            self.metadata: dict[str, Any] = {
                "job": job,
                "status": state.status,
                "crs": state.crs or (PIXEL_CRS if state.unlocated else empty),
                "model": state.model,
                "backend": "+".join(state.backends),
                "precision": state.precision,
                "mosaic": order.mosaic,
                "images": state.successful,
                "counts": self._count() if sieve else state.counts,
                "warnings": warnings_of(state),
            }
        else:
            self.metadata = sieve.apply(answer_of(database, index)).metadata.model_dump()
            self._entries = [database.entry(index)]
        self._crs = str(self.metadata["crs"])
        # DOTA's files are always in pixels.
        check_format(self.format, None if self.format == "dota" else self._crs)

    def write(self, scratch: Path) -> Iterator[bytes]:
        return write_answers(
            self._answers(), self.format, crs=self._crs, metadata=self.metadata, scratch=scratch
        )

    def _answers(self) -> Iterator[tuple[str, Answer]]:
        for entry in self._entries:
            yield entry.name, self._sieve.apply(unpack(self._database.answer(entry.index)).answer)

    def _count(self) -> dict[str, int]:
        """A pass of its own, since the counts come before the objects."""
        counts = Counter[str]()
        for _, answer in self._answers():
            counts.update(answer.metadata.counts)
        return dict(counts)
