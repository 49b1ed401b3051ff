"""All jobs: a folder each, which appears whole by one rename and goes with its database."""

import hashlib
import os
import re
import secrets
import shutil
import sqlite3
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path

from filelock import FileLock
from pydantic import ValidationError

from skewbox.service.core.addresses import printable
from skewbox.service.core.errors import (
    ConflictError,
    NoRoomError,
    OptionError,
    UnknownJobError,
)
from skewbox.service.core.limits import check_stored_uploads
from skewbox.service.core.settings import Settings
from skewbox.service.inference.results import SceneResult
from skewbox.service.io.sources import Source
from skewbox.service.jobs.database import FILE_NAME, Database, unpack
from skewbox.service.jobs.records import FINISHED, Entry, Inputs, JobSpec, State, now
from skewbox.service.jobs.recovery import InFlightLog

# The time, so that ids sort by age, then chance or the digest of an Idempotency-Key.
_ID = re.compile(r"[0-9a-f]{14}-[0-9a-f]{24}")
_SETTLED_NANOSECONDS = 2e9
_DAY = timedelta(days=1)


class JobStore:
    def __init__(self, settings: Settings) -> None:
        self.settings, self.root = settings, settings.jobs_dir
        self.root.mkdir(parents=True, exist_ok=True)
        # Why a job is waiting. Not on disk, since that may be what is full.
        self.blocked_reasons: dict[str, str] = {}
        self._known: dict[str, tuple[int, State]] = {}

    def ids(self) -> list[str]:
        """Lists the jobs' ids, oldest first."""
        return sorted(filter(_ID.fullmatch, os.listdir(self.root)))  # noqa: PTH208

    def exists(self, job: str) -> bool:
        return bool(_ID.fullmatch(job)) and (self.root / job / FILE_NAME).exists()

    @contextmanager
    def open(self, job: str) -> Iterator[Database]:
        self._check(job)
        try:
            with Database(self.root / job) as database:
                yield database
        except sqlite3.Error as error:
            self._check(job)
            if isinstance(error, sqlite3.OperationalError) and error.sqlite_errorcode != 1:
                raise NoRoomError(f"job {job} cannot be read now ({error}); try again") from None
            raise ConflictError(f"job {job} is damaged ({error}); delete it") from None
        except ValidationError:
            raise ConflictError(
                f"job {job} is damaged (a record is unreadable); delete it"
            ) from None

    def states(self) -> dict[str, State]:
        """Returns every readable job's state, oldest first.

        Only those that changed are read again.
        """
        known = {}
        for job in self.ids():
            with suppress(OSError, UnknownJobError, ConflictError, NoRoomError):
                known[job] = self._current(job)
        self._known = known
        return {job: state for job, (_, state) in known.items()}

    def count_by_status(self) -> dict[str, int]:
        counts = Counter[str](state.status for state in self.states().values())
        return {status: counts[status] for status in ("accepted", "running", *FINISHED)}

    def source(self, job: str, spec: JobSpec, entry: Entry) -> Source:
        """Makes an input's source under today's roots and limits, whatever they were before."""
        limits, roots = self.settings.job_limits, tuple(self.settings.input_roots)
        if spec.uploaded:
            path = self.root / job / entry.address
            return Source(path, entry.name, "upload", sidecars=entry.sidecars, limits=limits)
        return Source(entry.address, entry.name, "requested", roots, limits=limits)

    def finished_input(self, job: str, index: int) -> tuple[Source, SceneResult]:
        """Returns an input's source and result, for showing its picture with its boxes."""
        with self.open(job) as database:
            result = result_of(database, index)
            return self.source(job, database.spec(), database.entry(index)), result

    def check_room(self, size: int, *, written: bool = False) -> None:
        stored = sum(state.upload_bytes for state in self.states().values())
        limit = self.settings.max_stored_bytes
        check_stored_uploads(self.root, size, stored=stored, limit=limit, written=written)

    def repeated(self, key: str | None, state: State) -> str | None:
        """The job that an Idempotency-Key already stands for."""
        ending = _ending(key)
        for job in filter(self.exists, (job for job in self.ids() if job.endswith(ending))):
            if self._current(job)[1].request_digest != state.request_digest:
                raise OptionError(
                    f"this Idempotency-Key belongs to job {job}, another request; use a new key"
                )
            return job
        return None

    def add(
        self,
        folder: Path,
        spec: JobSpec,
        state: State,
        inputs: Inputs,
        key: str | None = None,
    ) -> str:
        """Takes over `folder`, with any uploads in it. On return, the job survives a power cut."""
        try:
            InFlightLog.create(folder)
            with Database(folder, new=True) as database:
                database.create(spec, state, inputs)
            # Syncs that arrive together share a commit of the file system's journal.
            with ThreadPoolExecutor(16) as pool:
                list(pool.map(_sync, [*folder.rglob("*"), folder]))
            with FileLock(self.root / "adding.lock"):
                job = self.repeated(key, state)
                if job is None:
                    if state.upload_bytes:
                        self.check_room(state.upload_bytes, written=True)
                    job = f"{time.time_ns() // 1000:014x}-{_ending(key)}"
                    folder.rename(self.root / job)
                    _sync(self.root)
            return job
        except (OSError, sqlite3.OperationalError) as error:
            raise NoRoomError(f"the job was not stored: {cannot_write(error)}") from None

    def delete(self, job: str) -> None:
        """Removes a job. Whichever server is running it finds the database gone, and stops."""
        self._check(job)
        (self.root / job / FILE_NAME).unlink(missing_ok=True)
        shutil.rmtree(self.root / job, ignore_errors=True)

    def sweep(self, states: dict[str, State]) -> None:
        """Removes jobs past the retention period, and what an interrupted deletion left."""
        days = self.settings.job_retention_days
        for job in self.ids():
            if job not in states:
                if not self.exists(job):
                    shutil.rmtree(self.root / job, ignore_errors=True)
            elif days and (end := states[job].finished) and (now() - end) / _DAY > days:
                with suppress(UnknownJobError):
                    self.delete(job)

    def _check(self, job: str) -> None:
        if not self.exists(job):
            raise UnknownJobError(f"there is no job {printable(job[:64])}; GET /jobs lists them")

    def _current(self, job: str) -> tuple[int, State]:
        known = self._known.get(job)
        if known and known[1].finished:
            return known
        changed = (self.root / job / FILE_NAME).stat().st_mtime_ns
        if known and known[0] == changed:
            return known
        with self.open(job) as database:
            # A file's time is too coarse to tell two quick changes apart.
            settled = time.time_ns() - changed > _SETTLED_NANOSECONDS
            return changed if settled else 0, database.state()


def result_of(database: Database, index: int) -> SceneResult:
    total = database.state().total
    if not 0 <= index < total:
        raise UnknownJobError(f"input: the job's inputs are numbered from 0 to {total - 1}")
    shown = database.input(index)
    if shown.status != "successful":
        raise ConflictError(f"input {index} has no results: {shown.error or 'it has not finished'}")
    return unpack(database.result(index))


def cannot_write(error: Exception) -> str:
    reason = getattr(error, "strerror", None) or error
    return f"the data folder's disk is full or failing ({reason}); delete jobs or free some space"


def _ending(key: str | None) -> str:
    return hashlib.sha256(key.encode()).hexdigest()[:24] if key else secrets.token_hex(12)


def _sync(path: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
