"""One input from its file to its answer, picking up whatever blocks are already done."""

import hashlib
import time
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Protocol

from skewbox.model.card import ModelCard
from skewbox.service.scene.footprints import find_footprint
from skewbox.service.scene.mosaic import Piece, place_piece
from skewbox.service.scene.options import DetectOptions
from skewbox.service.scene.pipeline import RanOn, conclude
from skewbox.service.scene.plan import Plan, open_plan
from skewbox.service.scene.search import BlockResult
from skewbox.service.scene.sources.source import Source
from skewbox.service.scene.sources.supervision import Supervisor, supervised

Results = Generator[tuple[int, BlockResult], None, None]


class Executor(Protocol):
    """Where blocks are searched."""

    card: ModelCard
    # How many inputs at a time keep it busy.
    lanes: int

    @property
    def ran_on(self) -> RanOn: ...

    def obstacle(self) -> str | None:
        """Why it can do nothing now."""

    def warnings(self) -> list[str]: ...

    def search(self, plan: Plan, indices: Sequence[int], proceed: Callable[[], None]) -> Results:
        """In any order. `proceed` is called often, and may raise to stop."""


class Checkpoints(Supervisor):
    """Keeps nothing."""

    def resume(self, plan: Plan) -> dict[int, BlockResult]:
        return {}

    def keep(self, index: int, result: BlockResult, share: float) -> None:
        """`share` of the input's tiles are now done."""


@dataclass(frozen=True)
class Scored:
    piece: Piece
    footprint: bytes | None


def score(
    source: Source,
    options: DetectOptions,
    executor: Executor,
    checkpoints: Checkpoints,
    *,
    mosaic: bool = False,
) -> Scored:
    started = time.perf_counter()
    with supervised(checkpoints), open_plan(source, executor.card, options) as plan:
        results, every = checkpoints.resume(plan), range(len(plan.blocks))
        tiles = sum(len(plan.blocks[index].tiles) for index in results)
        missing = [index for index in every if index not in results]
        with closing(executor.search(plan, missing, checkpoints.proceed)) as searched:
            for index, results[index] in searched:
                tiles += len(plan.blocks[index].tiles)
                checkpoints.keep(index, results[index], tiles / plan.tile_count)
        answer = conclude(plan, [results[index] for index in every], executor.ran_on, started)
        scene = plan.view.scene
        return Scored(
            place_piece(answer, scene) if mosaic else Piece(answer), find_footprint(scene)
        )


def stamp_of(plan: Plan) -> str:
    """Of the plan and of the files as it opened them. Blocks mix only if they agree in it."""
    versions = plan.view.scene.files.versions
    parts = [plan.digest, *(versions[address] for address in sorted(versions, key=str))]
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()[:32]
