"""A job's detections as one file, read from the store an input at a time."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from skewbox.service.jobs.database import Database
from skewbox.service.jobs.errors import ConflictError
from skewbox.service.jobs.packing import unpack
from skewbox.service.jobs.records import State
from skewbox.service.jobs.store import answer_of
from skewbox.service.scene.features import PIXEL_CRS
from skewbox.service.scene.formats import check_format, write_answers
from skewbox.service.scene.location import LONGITUDE_LATITUDE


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


class Results:
    """Of all inputs, or of the one at `index`. Whatever can be refused is refused here."""

    def __init__(self, database: Database, job: str, name: str | None, index: int | None) -> None:
        self._database, order, state = database, database.order(), database.state()
        self.format = name or order.options.format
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
                "counts": state.counts,
                "warnings": warnings_of(state),
            }
        else:
            self.metadata = answer_of(database, index).metadata.model_dump()
            self._entries = [database.entry(index)]
        self._crs = str(self.metadata["crs"])
        # DOTA's files are always in pixels.
        check_format(self.format, None if self.format == "dota" else self._crs)

    def write(self, scratch: Path) -> Iterator[bytes]:
        answers = (
            (entry.name, unpack(self._database.answer(entry.index)).answer)
            for entry in self._entries
        )
        return write_answers(
            answers, self.format, crs=self._crs, metadata=self.metadata, scratch=scratch
        )
