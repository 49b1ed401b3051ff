"""One job's SQLite file.

A file to each job means that deleting one needs no room and frees its space at once, and that
damage stays with one job. The journal is the rollback kind, which needs no room for reading.
"""

import json
import math
import os
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import numpy as np

from skewbox.model.structures.detections import Detections
from skewbox.service.core.errors import ConflictError
from skewbox.service.inference.results import COLUMNS, Metadata, SceneResult
from skewbox.service.jobs.records import Entry, Inputs, InputStatus, JobSpec, State

_RESULT_VERSION = 1

FILE_NAME = "job.sqlite"
SCHEMA_VERSION = 1
_SCHEMA = """
CREATE TABLE job (state TEXT NOT NULL);
CREATE TABLE orders (text TEXT NOT NULL);
CREATE TABLE entries (input INTEGER PRIMARY KEY, name TEXT, address BLOB, sidecars TEXT);
CREATE TABLE inputs (input INTEGER PRIMARY KEY, status TEXT NOT NULL, shown TEXT NOT NULL);
CREATE TABLE skipped (shown TEXT NOT NULL);
CREATE TABLE strikes (input INTEGER PRIMARY KEY, count INTEGER NOT NULL);
CREATE TABLE blocks (input INTEGER, stamp TEXT, block INTEGER, data BLOB,
                     PRIMARY KEY (input, stamp, block));
CREATE TABLE answers (input INTEGER, part INTEGER, data BLOB, PRIMARY KEY (input, part));
CREATE TABLE footprints (input INTEGER PRIMARY KEY, data BLOB NOT NULL)
"""
# SQLite takes no value over a gigabyte.
_PART_BYTES = 64 << 20
_PAGES_HELD = 65_535
_UNFINISHED = "status IN ('accepted', 'running')"


def pack(result: SceneResult) -> bytes:
    """Stores a result as a line of JSON, then a row of little-endian doubles for each object."""
    found, columns = result.detections, result.detections.columns
    flat = [columns[n].reshape(-1, math.prod(COLUMNS[n])) for n in COLUMNS if n in columns]
    rows = np.column_stack([found.boxes, found.scores, found.labels, *flat]).astype(
        "<f8", copy=False
    )
    head = {
        "version": _RESULT_VERSION,
        "columns": rows.shape[1],
        "classes": result.classes,
        "metadata": result.metadata.model_dump(),
    }
    return json.dumps(head).encode() + b"\n" + rows.tobytes()


def unpack(stored: bytes) -> SceneResult:
    """Reads a stored result, which needs neither its image nor its model."""
    end = stored.index(b"\n")
    head = json.loads(stored[:end])
    rows = np.frombuffer(stored[end + 1 :], "<f8").reshape(-1, head["columns"])
    widths = [5, 1, 1, *map(math.prod, COLUMNS.values())]
    boxes, scores, labels, *flat = np.hsplit(rows, np.cumsum(widths[:-1]))
    columns = {
        name: values.reshape(-1, *shape)
        for (name, shape), values in zip(COLUMNS.items(), flat, strict=True)
        if values.shape[1]
    }
    found = Detections(boxes, scores[:, 0], labels[:, 0].astype(np.int64), columns)
    return SceneResult(found, tuple(head["classes"]), Metadata.model_validate(head["metadata"]))


class Database:
    """One connection, for one thread at a time."""

    def __init__(self, folder: Path, *, new: bool = False) -> None:
        uri = f"{(folder / FILE_NAME).as_uri()}?mode={'rwc' if new else 'rw'}"
        self._connection = sqlite3.connect(
            uri, uri=True, timeout=60, isolation_level=None, check_same_thread=False
        )
        self._run, self._run_many = self._connection.execute, self._connection.executemany
        try:
            if not new and self._one("PRAGMA user_version") > SCHEMA_VERSION:
                raise ConflictError(f"job {folder.name} is from a later release; upgrade skewbox")
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._connection.close()

    @contextmanager
    def transaction(self, *, writing: bool = True) -> Iterator[None]:
        # Readers are shut out from the first page written, so a mosaic's changes wait in memory.
        self._run(f"PRAGMA cache_spill = {_PAGES_HELD}")
        self._run("BEGIN IMMEDIATE" if writing else "BEGIN")
        try:
            yield
            self._run("COMMIT")
        finally:
            self._connection.rollback()

    def create(self, spec: JobSpec, state: State, inputs: Inputs) -> None:
        entries, skipped = inputs.entries, inputs.skipped
        with self.transaction():
            self._run(f"PRAGMA user_version = {SCHEMA_VERSION}")
            for statement in _SCHEMA.split(";"):
                self._run(statement)
            self._run("INSERT INTO orders VALUES (?)", [spec.model_dump_json(exclude_none=True)])
            self._run("INSERT INTO job VALUES (?)", [state.model_dump_json()])
            self._run_many(
                "INSERT INTO entries VALUES (?, ?, ?, ?)",
                (
                    (e.index, e.name, os.fsencode(e.address), json.dumps(e.sidecars))
                    for e in entries
                ),
            )
            self._run_many(
                "INSERT INTO skipped VALUES (?)", ([file.model_dump_json()] for file in skipped)
            )
            self.save_inputs(InputStatus(index=entry.index, name=entry.name) for entry in entries)
            self.save_inputs(entries[index].failed(why) for index, why in inputs.errors.items())

    def spec(self) -> JobSpec:
        return JobSpec.model_validate_json(self._one("SELECT text FROM orders"))

    def save_spec(self, spec: JobSpec) -> None:
        self._run("UPDATE orders SET text = ?", [spec.model_dump_json(exclude_none=True)])

    def state(self) -> State:
        return State.model_validate_json(self._one("SELECT state FROM job"))

    def save_state(self, state: State) -> None:
        self._run("UPDATE job SET state = ?", [state.model_dump_json()])

    def entry(self, index: int) -> Entry:
        return self._entries("input = ?", index)[0]

    def unfinished(self) -> list[Entry]:
        return self._entries(_UNFINISHED)

    def input(self, index: int) -> InputStatus:
        shown = self._one("SELECT shown FROM inputs WHERE input = ?", index)
        return InputStatus.model_validate_json(shown)

    def begun(self) -> list[InputStatus]:
        shown = self._column("SELECT shown FROM inputs WHERE status = 'running'")
        return [InputStatus.model_validate_json(text) for text in shown]

    def successful(self) -> list[Entry]:
        return self._entries("status = 'successful'")

    def inputs_json(self, status: str | None, offset: int, limit: int) -> list[str]:
        """Returns a page of inputs as stored, ready to send, so that polling costs little."""
        query = "SELECT shown FROM inputs WHERE status = coalesce(?, status) ORDER BY input"
        return self._column(f"{query} LIMIT ? OFFSET ?", status, limit, offset)

    def skipped_json(self, offset: int, limit: int) -> list[str]:
        query = "SELECT shown FROM skipped ORDER BY rowid LIMIT ? OFFSET ?"
        return self._column(query, limit, offset)

    def save_inputs(self, inputs: Iterable[InputStatus]) -> None:
        rows = ((shown.index, shown.status, shown.model_dump_json()) for shown in inputs)
        self._run_many("REPLACE INTO inputs VALUES (?, ?, ?)", rows)

    def strikes(self) -> dict[int, int]:
        return dict(self._run("SELECT input, count FROM strikes"))

    def save_strikes(self, strikes: Mapping[int, int]) -> None:
        self._run("DELETE FROM strikes")
        self._run_many("INSERT INTO strikes VALUES (?, ?)", strikes.items())

    def blocks(self, index: int, fingerprint: str) -> dict[int, bytes]:
        query = "SELECT block, data FROM blocks WHERE input = ? AND stamp = ?"
        return dict(self._run(query, (index, fingerprint)))

    def save_blocks(self, index: int, blocks: Iterable[tuple[str, int, bytes]]) -> None:
        self._run_many("REPLACE INTO blocks VALUES (?, ?, ?, ?)", ((index, *b) for b in blocks))

    def drop_blocks(self, indices: Iterable[int]) -> None:
        self._run_many("DELETE FROM blocks WHERE input = ?", ([index] for index in indices))

    def result(self, index: int) -> bytes:
        query = "SELECT data FROM answers WHERE input = ? ORDER BY part"
        return b"".join(self._column(query, index))

    def save_result(self, index: int, packed: bytes) -> None:
        self._run("DELETE FROM answers WHERE input = ?", [index])
        for start in range(0, len(packed), _PART_BYTES):
            part = memoryview(packed)[start : start + _PART_BYTES]
            self._run("INSERT INTO answers VALUES (?, ?, ?)", (index, start, part))

    def footprints(self) -> dict[int, bytes]:
        return dict(self._run("SELECT input, data FROM footprints ORDER BY input"))

    def save_footprint(self, index: int, footprint: bytes) -> None:
        self._run("REPLACE INTO footprints VALUES (?, ?)", (index, footprint))

    def _entries(self, where: str, *values: Any) -> list[Entry]:
        query = "SELECT input, name, address, sidecars FROM entries JOIN inputs USING (input)"
        rows = self._run(f"{query} WHERE {where} ORDER BY input", values).fetchall()
        return [
            Entry(index, name, os.fsdecode(address), tuple(map(tuple, json.loads(sidecars))))
            for index, name, address, sidecars in rows
        ]

    def _column(self, query: str, *values: Any) -> list[Any]:
        return [row[0] for row in self._run(query, values).fetchall()]

    def _one(self, query: str, *values: Any) -> Any:
        return self._column(query, *values)[0]
