"""What needs all of a job's inputs: saying that they overlap, or merging them as a mosaic."""

import logging
import sqlite3
from collections import Counter
from collections.abc import Callable

from skewbox.service.jobs.database import Database
from skewbox.service.jobs.errors import StoppedError
from skewbox.service.jobs.ledger import successful_input
from skewbox.service.jobs.packing import pack, unpack
from skewbox.service.jobs.records import InputStatus, Order, State, now
from skewbox.service.scene.footprints import overlapping
from skewbox.service.scene.mosaic import Piece, plan_mosaic

_NAMED = 3

_log = logging.getLogger(__name__)


def finish(
    database: Database, order: Order, state: State, proceed: Callable[[], None], *, able: bool
) -> None:
    """In one transaction, so that a crash never leaves a mosaic half merged."""
    if able:
        try:
            _finish(database, order, state.model_copy(deep=True), proceed)
            return
        except (sqlite3.OperationalError, StoppedError):
            raise
        except Exception:  # noqa: BLE001 - the inputs' own results must still be had.
            _log.exception("Comparing a job's inputs failed")
    state = state.model_copy(deep=True)
    state.warnings.append(
        "The inputs could not be compared with each other, so an object in several of them is "
        "counted in each. The server's log may have the cause."
    )
    with database.transaction():
        _close(database, state, failed=order.mosaic)


def _finish(database: Database, order: Order, state: State, proceed: Callable[[], None]) -> None:
    def load(index: int) -> Piece:
        proceed()
        return unpack(database.answer(index))

    footprints = database.footprints()
    edits = plan_mosaic(footprints, load) if order.mosaic else {}
    if order.mosaic and (unplaced := state.successful - len(footprints)):
        state.warnings.append(f"{unplaced} of the inputs have no location, so were not merged.")
    if not order.mosaic and (indices := overlapping(footprints)):
        names = [database.entry(index).name for index in indices[:_NAMED]]
        state.warnings.append(overlap_warning(len(indices), names, "mosaic=true"))
    with database.transaction():
        counts = Counter(state.counts)
        for index, edit in edits.items():
            before = load(index)
            after = edit.apply(before)
            counts.subtract(before.answer.metadata.counts)
            counts.update(after.answer.metadata.counts)
            database.save_answer(index, pack(after))
            database.save_inputs([successful_input(database.entry(index), after.answer.metadata)])
        state.counts = dict(+counts)
        _close(database, state, failed=False)


def overlap_warning(count: int, names: list[str], option: str) -> str:
    return (
        f"{count} inputs overlap on the ground, such as {', '.join(names[:_NAMED])}, so an object "
        f"may be counted in each. If they are one mosaic and not a time series, use {option}."
    )


def _close(database: Database, state: State, *, failed: bool) -> None:
    state.status = "failed" if failed or state.failed else "successful"
    state.finished = state.updated = now()
    state.started, state.seconds_left = state.started or state.finished, None
    if state.failed:
        (first,) = database.inputs_json("failed", 0, 1)
        reason = InputStatus.model_validate_json(first).error
        state.message = f"{state.failed} of {state.total} inputs failed; the first: {reason}"
    elif failed:
        state.message = "the mosaic could not be merged; each input's own results are kept"
    database.save_state(state)
