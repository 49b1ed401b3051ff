"""What a runtime is, and the host's work between the trunk and the head."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from skewbox.model.config import Precision
from skewbox.model.store.card import ModelCard
from skewbox.model.structures.boxes import Floats, Ints, Pixels
from skewbox.model.structures.detections import Detections, select_detections, select_proposals


@dataclass(frozen=True)
class TileResult:
    detections: Detections
    # A cap cut a proposal that scored well, so the tile may hold more objects than were found.
    crowded: bool


class Runtime(Protocol):
    card: ModelCard
    backend: str
    precision: Precision
    # Each faster choice that failed, and why.
    warnings: tuple[str, ...]
    # How many calls to `detect` should run at once, and the most tiles that one should take.
    streams: int
    batch_size: int

    def detect(self, tiles: Pixels) -> list[TileResult]:
        """One result for each of (B, H, W, 3) RGB tiles, whatever its batch mates are."""
        ...


class TrunkOutputs(NamedTuple):
    """The trunk's outputs: (B, positions, C), (B, levels, count, 5) and (B, levels, count)."""

    pyramid: Floats
    proposals: Floats
    scores: Floats


class BaseRuntime(ABC):
    card: ModelCard
    backend: str
    precision: Precision = "fp32"
    warnings: tuple[str, ...] = ()
    streams = 1
    # A CPU gains nothing from larger batches, and they change how its sums round.
    batch_size = 1

    @abstractmethod
    def detect(self, tiles: Pixels) -> list[TileResult]: ...


class TwoStageRuntime(BaseRuntime):
    """A runtime that, by default, selects proposals on the host and refines only those."""

    @abstractmethod
    def run_trunk(self, tiles: Pixels) -> TrunkOutputs: ...

    @abstractmethod
    def run_head(self, pyramid: Floats, rois: Floats, tile_shape: Ints) -> tuple[Floats, Floats]:
        """Boxes (B, R, 5) and class scores (B, R, classes)."""

    def detect(self, tiles: Pixels) -> list[TileResult]:
        selection, tile_shape = self.card.network.selection, np.array(tiles.shape[1:3], np.int64)
        cap, added, results = selection.max_proposals, self.card.network.added_heads, []
        for pyramid, proposals, proposal_scores in zip(*self.run_trunk(tiles), strict=True):
            rois, scores = select_proposals(proposals, proposal_scores, selection)
            found = Detections.join([])
            if len(rois):
                boxes, class_scores = self.run_head(pyramid[None], rois[None, :cap], tile_shape)
                found = select_detections(boxes[0], class_scores[0], scores[:cap], selection, added)
            best_cut = max(proposal_scores[:, -1].max(), scores[cap:].max(initial=0))
            results.append(TileResult(found, bool(best_cut > selection.crowded_score)))
        return results
