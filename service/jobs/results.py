"""A job's detections as one file, read from the store an input at a time."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from skewbox.service.core.errors import ConflictError, OptionError
from skewbox.service.geo.georeferencing import LONGITUDE_LATITUDE
from skewbox.service.inference.results import SceneResult
from skewbox.service.jobs.database import Database, unpack
from skewbox.service.jobs.records import State
from skewbox.service.jobs.store import result_of
from skewbox.service.writers import check_format, write_results

_FOR_PIXELS = "?input=N gives one's in pixels."


def warnings_of(state: State) -> list[str]:
    return state.file_warnings(_FOR_PIXELS) + state.input_warnings()


@dataclass(frozen=True)
class ResultFilter:
    """Which of the stored objects to give."""

    min_score: float | None = None
    classes: tuple[str, ...] | None = None

    def __bool__(self) -> bool:
        return self.min_score is not None or self.classes is not None

    def apply(self, result: SceneResult) -> SceneResult:
        if not self:
            return result
        if unknown := [name for name in self.classes or () if name not in result.classes]:
            raise OptionError(
                f"classes: the job has no class {unknown[0]!r}; it has {', '.join(result.classes)}"
            )
        found, wanted = result.detections, np.isin(result.classes, self.classes or result.classes)
        min_score = max(self.min_score or 0, result.metadata.min_score)
        result = replace(
            result, metadata=result.metadata.model_copy(update={"min_score": min_score})
        )
        return result.with_detections(
            found[wanted[found.labels] & (found.scores >= (self.min_score or 0))]
        )


_ALL = ResultFilter()


class JobResults:
    """The results of all inputs, or of the one at `index`. What can be refused is refused here."""

    def __init__(
        self,
        database: Database,
        job: str,
        name: str | None,
        index: int | None,
        result_filter: ResultFilter = _ALL,
    ) -> None:
        self._database, spec, state = database, database.spec(), database.state()
        self.format, self._filter = name or spec.options.format, result_filter
        searched = spec.options.classes
        if searched and (others := set(result_filter.classes or ()) - set(searched)):
            raise OptionError(
                f"classes: the job did not search for {min(others)!r}, only {', '.join(searched)}"
            )
        if not state.finished and (index is None or spec.mosaic):
            raise ConflictError(
                f"job {job} has not finished; ask again once it is successful or failed"
            )
        if index is None:
            self._entries = database.successful()
            empty = spec.options.crs or LONGITUDE_LATITUDE
            self.metadata: dict[str, Any] = {
                "job": job,
                "status": state.status,
                "model": state.model,
                "precision": state.precision,
                "mosaic": spec.mosaic,
                **state.file_metadata(empty, _FOR_PIXELS),
            }
            if result_filter:
                self.metadata["counts"] = self._count()
        else:
            self.metadata = result_filter.apply(result_of(database, index)).metadata.model_dump()
            self._entries = [database.entry(index)]
        self._crs = str(self.metadata["crs"])
        # DOTA's files are always in pixels.
        check_format(self.format, None if self.format == "dota" else self._crs)

    def write(self, scratch: Path) -> Iterator[bytes]:
        return write_results(
            self._results(), self.format, crs=self._crs, metadata=self.metadata, scratch=scratch
        )

    def _results(self) -> Iterator[tuple[str, SceneResult]]:
        for entry in self._entries:
            yield entry.name, self._filter.apply(unpack(self._database.result(entry.index)))

    def _count(self) -> dict[str, int]:
        """A pass of its own, since the counts come before the objects."""
        counts = Counter[str]()
        for _, result in self._results():
            counts.update(result.metadata.counts)
        return dict(counts)
