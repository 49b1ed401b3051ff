"""Searches blocks on Dask's workers. Placing tasks, and redoing a lost worker's, are Dask's."""

import pickle
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass, replace
from queue import Empty, SimpleQueue

from distributed import Future, KilledWorker

from skewbox.model.card import ModelCard
from skewbox.model.config import Precision
from skewbox.model.errors import ModelError, SkewboxError
from skewbox.service.jobs.cluster import Cluster, Member
from skewbox.service.jobs.crashes import MAX_LANES
from skewbox.service.jobs.errors import ClusterAwayError, WorkerKilledError
from skewbox.service.jobs.local import LargeScenes
from skewbox.service.jobs.records import State
from skewbox.service.jobs.scoring import Results, stamp_of
from skewbox.service.jobs.task import Reply, Task, resource_for, search_blocks
from skewbox.service.scene.errors import PassingFaultError
from skewbox.service.scene.plan import Plan
from skewbox.service.scene.search import BlockResult

# Neighbours share pixels, and a task is also what a cancelled job still waits for.
_MOST_BLOCKS_A_TASK = 4
# A job that has not begun waits this long for a worker with its model, if there are only others.
_PATIENCE_SECONDS = 15
_MAX_WARNINGS = 10
_LOST = "the connection to the scheduler was lost"


@dataclass(frozen=True)
class _RanOn:
    backend: str
    precision: Precision
    warnings: tuple[str, ...] = ()


class DaskExecutor:
    lanes = MAX_LANES

    def __init__(self, cluster: Cluster, card: ModelCard, digest: str, state: State) -> None:
        self._cluster, self.card, self._digest = cluster, card, digest
        self._precision, self._begun = state.precision, state.started is not None
        self._backends, self._large = set(state.backends), LargeScenes(4)
        self._mismatched_since: float | None = None
        self._warnings: dict[str, str] = {}

    @property
    def ran_on(self) -> _RanOn:
        assert self._precision
        return _RanOn("+".join(sorted(self._backends)), self._precision)

    def obstacle(self) -> str | None:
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
        if not self._begun and time.monotonic() - self._mismatched_since > _PATIENCE_SECONDS:
            raise ModelError(reason)
        return reason

    def warnings(self) -> list[str]:
        return list(self._warnings.copy().values())

    def search(self, plan: Plan, indices: Sequence[int], proceed: Callable[[], None]) -> Results:
        source = plan.view.scene.source
        sent = pickle.dumps(replace(source, scratch=None))
        common = Task(sent, plan.options.model_dump_json(exclude_none=True), stamp_of(plan), ())
        waiting, done = deque(indices), SimpleQueue[Future]()
        # Each task's blocks, and the only workers that may take it, if not all.
        flying: dict[Future, tuple[tuple[int, ...], list[str]]] = {}
        # Workers that cannot see this input.
        blind: dict[str, str] = {}
        try:
            with self._large.turn(plan, proceed):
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
                search_blocks, task, pure=False, resources=resources, workers=only or None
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
        raise PassingFaultError(
            f"Dask could not run {name} ({type(error).__name__}); check that the scheduler and "
            "workers have this release of skewbox"
        ) from None
    if reply.fault in ("passing", "final"):
        kind = PassingFaultError if reply.fault == "passing" else SkewboxError
        raise kind(f"on worker {reply.worker}, {reply.reason}")
    return reply
