"""The server's side of a Dask cluster: its connection, and an executor that runs blocks on it.

Placing tasks, and redoing a lost worker's, are Dask's.
"""

import logging
import pickle
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import dataclass, replace
from queue import Empty, SimpleQueue
from typing import Any, Self, cast

import dask
from distributed import Client, Future, KilledWorker, Security
from distributed.comm import get_address_host, parse_address

from skewbox.model.config import Precision
from skewbox.model.errors import ModelError, SkewboxError
from skewbox.model.store.card import ModelCard
from skewbox.service.core.errors import (
    ClusterAwayError,
    OptionError,
    TransientError,
    WorkerKilledError,
)
from skewbox.service.core.limits import AdmissionQueue
from skewbox.service.core.settings import Settings
from skewbox.service.inference.blocks import BlockResult
from skewbox.service.inference.pipeline import BlockResults
from skewbox.service.inference.plan import Plan
from skewbox.service.jobs.dask.task import Reply, Task, resource_for, run_blocks
from skewbox.service.jobs.records import State
from skewbox.service.jobs.recovery import MAX_THREADS

_SECONDS_BETWEEN_LOOKS = 0.5
_CONNECT_SECONDS = 5

_log = logging.getLogger(__name__)

# Neighbours share pixels, and a task is also what a cancelled job still waits for.
_MOST_BLOCKS_A_TASK = 4
_MAX_WARNINGS = 10
_LOST = "the connection to the scheduler was lost"


@dataclass(frozen=True)
class Member:
    """A worker, by what it offers."""

    address: str
    threads: int
    digest: str
    precision: Precision
    backend: str
    model: str


def security_for(settings: Settings, role: str) -> Security:
    """Checks the address and certificates. Dask's own configuration gives any that are unset."""
    address = settings.scheduler or ""
    try:
        scheme = parse_address(address)[0]
        get_address_host(address)
    except ValueError:
        scheme = ""
    if scheme not in ("tcp", "tls"):
        raise OptionError(f"scheduler: {address!r} is not like tls://HOST:8786 or tcp://HOST:8786")
    files = {
        "tls_ca_file": settings.tls_ca_file,
        f"tls_{role}_cert": settings.tls_cert,
        f"tls_{role}_key": settings.tls_key,
    }
    given: dict[str, Any] = {name: str(path) for name, path in files.items() if path}
    if given and scheme != "tls":
        raise OptionError(f"scheduler: certificates are set, so {address} must begin with tls://")
    security = Security(require_encryption=scheme == "tls", **given)
    try:
        context = security.get_connection_args(role)["ssl_context"]
    except OSError as error:
        raise OptionError(f"the TLS certificates or key cannot be used: {error}") from None
    if scheme == "tls" and context is None:
        raise OptionError("tls:// needs SKEWBOX_TLS_CA_FILE, SKEWBOX_TLS_CERT and SKEWBOX_TLS_KEY")
    return security


class Cluster:
    """Connects in the background, so that the server starts and serves /detect without it."""

    def __init__(self, settings: Settings) -> None:
        self.address, self._security = settings.scheduler, security_for(settings, "client")
        self.members: list[Member] = []
        # Why there is no connection.
        self.fault: str | None = f"connecting to the scheduler at {self.address}"
        self._client: Client | None = None
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="cluster", daemon=True)
        # Its profiler samples the event loop a hundred times a second.
        dask.config.set({"distributed.worker.profile.enabled": False})

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._closing.set()
        self._thread.join(2 * _CONNECT_SECONDS)

    @property
    def client(self) -> Client:
        client = self._client
        if client is None or client.status != "running":
            raise ClusterAwayError(self.fault or f"the scheduler at {self.address} was lost")
        return client

    def _watch(self) -> None:
        while not self._closing.is_set():
            try:
                self._look()
            except Exception as error:  # noqa: BLE001 - Dask's transports raise many kinds.
                fault = f"the scheduler at {self.address} cannot be reached"
                if "ssl" in repr(error.__cause__ or error).lower():
                    fault += "; check that one authority signed both ends' certificates"
                if fault != self.fault:
                    _log.warning("Jobs wait, since %s: %r", fault, error)
                self.fault, self.members = fault, []
                self._disconnect()
            self._closing.wait(_SECONDS_BETWEEN_LOOKS)
        self._disconnect()

    def _look(self) -> None:
        if self._client is None:
            self._client = Client(
                self.address,
                security=self._security,
                timeout=_CONNECT_SECONDS,
                set_as_default=False,
            )
        client = self.client
        info = client.sync(cast(Any, client.scheduler).identity, n_workers=-1, callback_timeout=60)
        self.members = [
            member
            for address, worker in info["workers"].items()
            if (member := _member(address, worker))
        ]
        self.fault = None

    def _disconnect(self) -> None:
        client, self._client = self._client, None
        if client is not None:
            with suppress(Exception):
                client.close(timeout=2)


def _member(address: str, worker: dict[str, Any]) -> Member | None:
    """Describes one of our workers. It returns None for a plain Dask worker."""
    offers = dict(name.split(" ", 1) for name in worker["resources"] if " " in name)
    if not {"skewbox", "runs"} <= offers.keys():
        return None
    digest, precision = offers["skewbox"].split()
    return Member(address, worker["nthreads"], digest, precision, *offers["runs"].split(" ", 1))


@dataclass(frozen=True)
class _RanOn:
    backend: str
    precision: Precision
    warnings: tuple[str, ...] = ()


class DaskExecutor:
    threads = MAX_THREADS

    def __init__(
        self, cluster: Cluster, card: ModelCard, digest: str, state: State, patience: float = 15
    ) -> None:
        """A job that has not begun waits `patience` seconds while all workers have other models."""
        self._patience = patience
        self._cluster, self.card, self._digest = cluster, card, digest
        self._precision, self._begun = state.precision, state.started is not None
        self._backends, self.large_scenes = set(state.backends), AdmissionQueue(4)
        self._mismatched_since: float | None = None
        self._warnings: dict[str, str] = {}

    @property
    def ran_on(self) -> _RanOn:
        assert self._precision
        return _RanOn("+".join(sorted(self._backends)), self._precision)

    def blocked_reason(self) -> str | None:
        """The first time that there is none, the precision is fixed as most workers have it."""
        members = self._cluster.members
        if able := self._able(members):
            self._begun = True
            self._precision = Counter(member.precision for member in able).most_common(1)[0][0]
            able = self._able(members)
            self._backends = self._backends | {member.backend for member in able}
            for member in set(members) - set(able):
                self._warn(member.address, f"{self._mismatch(member)}, so it was not used.")
            return None
        if not members:
            self._mismatched_since = None
            return self._cluster.fault or (
                f"the scheduler has no workers; run 'skewbox worker {self._cluster.address}'"
            )
        reason = f"{self._mismatch(members[0])}; start workers with the job's model and precision"
        self._mismatched_since = self._mismatched_since or time.monotonic()
        if not self._begun and time.monotonic() - self._mismatched_since > self._patience:
            raise ModelError(reason)
        return reason

    def warnings(self) -> list[str]:
        return list(self._warnings.copy().values())

    def run(self, plan: Plan, indices: Sequence[int], proceed: Callable[[], None]) -> BlockResults:
        source = plan.scene.source
        sent = pickle.dumps(replace(source, scratch=None))
        common = Task(sent, plan.options.model_dump_json(exclude_none=True), plan.fingerprint, ())
        waiting, done = deque(indices), SimpleQueue[Future]()
        # Each task's blocks, and the only workers that may take it, if not all.
        flying: dict[Future, tuple[tuple[int, ...], list[str]]] = {}
        # Workers that cannot see this input.
        blind: dict[str, str] = {}
        try:
            while waiting or flying:
                proceed()
                able = self._able(self._cluster.members)
                seeing = [member.address for member in able if member.address not in blind]
                if able and not seeing:
                    raise SkewboxError(next(iter(blind.values())))
                window = 2 * sum(member.threads for member in able)
                while waiting and len(flying) < window:
                    size = min(_MOST_BLOCKS_A_TASK, -(-len(waiting) // window))
                    blocks = tuple(waiting.popleft() for _ in range(size))
                    only = seeing if blind else []
                    future = self._submit(replace(common, blocks=blocks), only)
                    flying[future] = blocks, only
                    future.add_done_callback(done.put)
                try:
                    future = done.get(timeout=0.2)
                except Empty:
                    for future, (_, only) in flying.items():
                        self._check_reachable(future, only)
                    continue
                blocks, reply = flying.pop(future)[0], _reply(future, source.name)
                if reply.fault == "unseen":
                    blind[reply.worker] = reason = f"worker {reply.worker} {reply.reason}"
                    self._warn(reply.worker, reason)
                    waiting.extendleft(reversed(blocks))
                else:
                    results = map(BlockResult.from_bytes, reply.results)
                    yield from zip(blocks, results, strict=True)
        finally:
            for future in flying:
                future.release()

    def _submit(self, task: Task, only: list[str]) -> Future:
        resources = {resource_for(self._digest, self.ran_on.precision): 1}
        try:
            return self._cluster.client.submit(
                run_blocks, task, pure=False, resources=resources, workers=only or None
            )
        except (OSError, RuntimeError):
            raise ClusterAwayError(_LOST) from None

    def _check_reachable(self, future: Future, only: list[str]) -> None:
        if future.client is not self._cluster.client:
            raise ClusterAwayError(_LOST)
        if only and not any(member.address in only for member in self._cluster.members):
            raise ClusterAwayError("the workers that could see an input have gone")

    def _able(self, members: list[Member]) -> list[Member]:
        return [
            member
            for member in members
            if member.digest == self._digest and self._precision in (None, member.precision)
        ]

    def _mismatch(self, member: Member) -> str:
        return (
            f"worker {member.address} has another model or precision, {member.model} "
            f"({member.digest[:8]}, {member.precision}), than the job's {self.card.name} "
            f"({self._digest[:8]}, {self._precision or 'any'})"
        )

    def _warn(self, worker: str, text: str) -> None:
        if len(self._warnings) < _MAX_WARNINGS:
            self._warnings.setdefault(worker, text)


def _reply(future: Future, name: str) -> Reply:
    try:
        reply: Reply = future.result()
    except KilledWorker as error:
        raise WorkerKilledError(
            f"{error.allowed_failures + 1} workers in a row died on {name}; it may be damaged, or "
            "need more memory than they have"
        ) from None
    except (CancelledError, OSError, RuntimeError):
        raise ClusterAwayError(_LOST) from None
    except Exception as error:  # noqa: BLE001 - the task itself never raises.
        raise TransientError(
            f"Dask could not run {name} ({type(error).__name__}); check that the scheduler and "
            "workers have this release of skewbox"
        ) from None
    if reply.fault in ("passing", "final"):
        kind = TransientError if reply.fault == "passing" else SkewboxError
        raise kind(f"on worker {reply.worker}, {reply.reason}")
    return reply
