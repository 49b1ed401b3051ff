"""Gathers what a job's threads have done, and commits it in batches."""

import threading
import time
from collections import Counter, deque
from dataclasses import dataclass, field

from skewbox.service.jobs.database import Database
from skewbox.service.jobs.packing import pack
from skewbox.service.jobs.records import Entry, InputStatus, Note, State, now
from skewbox.service.jobs.scoring import Scored
from skewbox.service.scene.features import PIXEL_CRS
from skewbox.service.scene.pipeline import Metadata

_MAX_NOTES = 20
# The time left follows the pace of this many recent commits.
_PACE_COMMITS = 2400


@dataclass
class _Change:
    shown: InputStatus
    share: float = 0
    blocks: list[tuple[str, int, bytes]] = field(default_factory=list)
    metadata: Metadata | None = None
    packed: bytes = b""
    footprint: bytes | None = None


class Ledger:
    """Any thread may report. One commits, and `state` is what it last committed."""

    def __init__(self, database: Database, strikes: dict[int, int]) -> None:
        self._database, self.strikes, self.state = database, strikes, database.state()
        self._shares = {shown.index: shown.progress / 100 for shown in database.begun()}
        self._lock = threading.Lock()
        self._changes: dict[int, _Change] = {}
        # A batch that could not be written waits here.
        self._batch: dict[int, _Change] = {}
        self._pace: deque[tuple[float, float]] = deque(maxlen=_PACE_COMMITS)

    def advance(self, entry: Entry, share: float, *blocks: tuple[str, int, bytes]) -> None:
        shown = InputStatus(
            index=entry.index, name=entry.name, status="running", progress=min(int(100 * share), 99)
        )
        with self._lock:
            change = self._changes.setdefault(entry.index, _Change(shown))
            change.shown, change.share = shown, share
            change.blocks += blocks

    def succeed(self, entry: Entry, scored: Scored) -> None:
        metadata = scored.piece.answer.metadata
        shown = successful_input(entry, metadata)
        self._settle(_Change(shown, 1, [], metadata, pack(scored.piece), scored.footprint))

    def fail(self, entry: Entry, reason: str) -> None:
        self._settle(_Change(entry.failed(reason), 1))

    def commit(self) -> set[int]:
        """Returns the inputs that made progress. If it raises, nothing is lost: call it again."""
        if not self._batch:
            with self._lock:
                self._batch, self._changes = self._changes, {}
        batch, database = self._batch, self._database
        if not batch:
            return set()
        ended = [change for change in batch.values() if change.shown.status != "running"]
        moved = {i for i, change in batch.items() if change.blocks}
        moved.update(change.shown.index for change in ended)
        strikes = {index: count for index, count in self.strikes.items() if index not in moved}
        shares = self._shares | {index: change.share for index, change in batch.items()}
        state = self.state.model_copy(deep=True)
        for change in ended:
            del shares[change.shown.index]
            _tally(state, change)
        state.done, state.updated = state.successful + state.failed + sum(shares.values()), now()
        state.seconds_left = self._seconds_left(state)

        with database.transaction():
            database.save_inputs(change.shown for change in batch.values())
            database.drop_blocks(change.shown.index for change in ended)
            for index, change in batch.items():
                if change.blocks:
                    database.save_blocks(index, change.blocks)
                if change.packed:
                    database.save_answer(index, change.packed)
                if change.footprint:
                    database.save_footprint(index, change.footprint)
            if strikes != self.strikes:
                database.save_strikes(strikes)
            database.save_state(state)
        self.state, self.strikes, self._shares, self._batch = state, strikes, shares, {}
        return moved

    def _settle(self, change: _Change) -> None:
        with self._lock:
            self._changes[change.shown.index] = change

    def _seconds_left(self, state: State) -> float | None:
        self._pace.append((time.monotonic(), state.done))
        (then, before), (later, after) = self._pace[0], self._pace[-1]
        if after <= before:
            return None
        return round((state.total - after) * (later - then) / (after - before), 1)


def successful_input(entry: Entry, metadata: Metadata) -> InputStatus:
    return InputStatus(
        index=entry.index,
        name=entry.name,
        status="successful",
        progress=100,
        count=sum(metadata.counts.values()),
        counts=metadata.counts,
        warnings=metadata.warnings,
    )


def _tally(state: State, change: _Change) -> None:
    metadata = change.metadata
    if metadata is None:
        state.failed += 1
        return
    state.successful += 1
    if metadata.counts:
        state.counts = dict(Counter(state.counts) + Counter(metadata.counts))
    if metadata.crs == PIXEL_CRS:
        state.unlocated += 1
    else:
        state.crs = metadata.crs
    if metadata.backend not in state.backends:
        state.backends.append(metadata.backend)
    for text in metadata.warnings:
        if text not in state.notes and len(state.notes) >= _MAX_NOTES:
            text = "There are further warnings; see each input's."
        state.notes.setdefault(text, Note(first=change.shown.name)).count += 1
