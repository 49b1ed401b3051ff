"""What a runtime is, and the host's work between the trunk and the head."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from skewbox.model.boxes import Floats, Ints, Pixels
from skewbox.model.card import ModelCard
from skewbox.model.detections import Detections, select_detections, select_proposals


@dataclass(frozen=True)
class TileResult:
    detections: Detections
    # A cap cut a proposal that scored well, so the tile may hold more objects than were found.
    crowded: bool


class Runtime(Protocol):
    card: ModelCard
    backend: str
    precision: str
    # How many calls to `detect` should run at once, and the most tiles that one should take.
    streams: int
    batch_size: int

    def detect(self, tiles: Pixels) -> list[TileResult]:
        """One result for each of (B, H, W, 3) RGB tiles, whatever its batch mates are."""
        ...


class TrunkOutputs(NamedTuple):
    """Shaped (B, positions, C), (B, K, 5), (B, K) and (K,). Each level is sorted best first."""

    pyramid: Floats
    proposals: Floats
    scores: Floats
    levels: Ints


class HostRuntime(ABC):
    """Selects proposals on the host, so that the head runs only on those that score."""

    card: ModelCard
    precision = "fp32"
    # A CPU gains nothing from larger batches, and they change how its sums round.
    batch_size = 1

    @abstractmethod
    def run_trunk(self, tiles: Pixels) -> TrunkOutputs: ...

    @abstractmethod
    def run_head(self, pyramid: Floats, rois: Floats, tile_shape: Ints) -> tuple[Floats, Floats]:
        """Boxes (B, R, 5) and class scores (B, R, classes)."""

    def detect(self, tiles: Pixels) -> list[TileResult]:
        trunk = self.run_trunk(tiles)
        tile_shape = np.array(tiles.shape[1:3], np.int64)
        return [self._finish(trunk, index, tile_shape) for index in range(len(tiles))]

    def _finish(self, trunk: TrunkOutputs, index: int, tile_shape: Ints) -> TileResult:
        selection = self.card.detector.selection
        proposals, scores = trunk.proposals[index], trunk.scores[index]
        distinct = select_proposals(proposals, scores, trunk.levels, selection)
        chosen, cut = np.split(distinct, [selection.max_proposals])

        counts = np.bincount(trunk.levels)
        last_of_full_levels = (np.cumsum(counts) - 1)[counts == selection.proposals_per_level]
        crowded = bool(
            (scores[np.append(cut, last_of_full_levels)] > selection.crowded_score).any()
        )
        if not len(chosen):
            return TileResult(Detections.join([]), crowded)
        pyramid = trunk.pyramid[index : index + 1]
        boxes, class_scores = self.run_head(pyramid, proposals[None, chosen], tile_shape)
        found = select_detections(boxes[0], class_scores[0], scores[chosen], selection)
        return TileResult(found, crowded)
