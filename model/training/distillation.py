"""Knowledge distillation, which keeps a starting model's classes when no data set labels them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from skewbox.model.boxes import Flags
from skewbox.model.network.detector import Detector
from skewbox.model.network.proposal_head import AnchorOutputs

_FEATURE_WEIGHT, _PROPOSAL_WEIGHT, _CLASS_WEIGHT = 10, 2, 4


class Predictions(NamedTuple):
    """A detector's raw outputs for a batch: its RoI table, and those of both stages."""

    table: Tensor
    anchors: AnchorOutputs
    logits: Tensor
    deltas: Tensor


class Teacher:
    """The starting model, with the student's classes, of which it teaches those in `kept`."""

    def __init__(self, detector: Detector, kept: Sequence[int]) -> None:
        self.detector, self.kept = detector.eval().requires_grad_(False), list(kept)

    @torch.no_grad()
    def predict(self, tiles: Tensor, rois: Tensor, tile_shape: Tensor) -> Predictions:
        table, levels = self.detector(tiles)
        second_stage = self.detector.box_head(table, rois, tile_shape)
        return Predictions(table, AnchorOutputs.join(levels), *second_stage)

    def losses(
        self, student: Predictions, taught: Predictions, free_anchors: Flags, free_rois: Flags
    ) -> dict[str, Tensor]:
        """How far the student has drifted, on the anchors and RoIs that no label claims."""
        anchors, rois = (
            torch.from_numpy(free).to(student.logits.device) for free in (free_anchors, free_rois)
        )
        scores = taught.anchors.logits.sigmoid()
        entropy = F.binary_cross_entropy_with_logits
        first = entropy(student.anchors.logits, scores, reduction="none")
        first = first - entropy(taught.anchors.logits, scores, reduction="none")
        if student.anchors.deltas.shape == taught.anchors.deltas.shape:
            first = first + scores * _distance(student.anchors.deltas, taught.anchors.deltas)

        own, wanted = self._kept_odds(student.logits), self._kept_odds(taught.logits)
        second = F.kl_div(own, wanted, reduction="none", log_target=True).sum(dim=-1)
        second = second + wanted[..., :-1].exp().sum(-1) * _distance(student.deltas, taught.deltas)
        features = F.mse_loss(student.table.float(), taught.table.float())
        return {
            "distilled_features": _FEATURE_WEIGHT * features / taught.table.float().var(),
            "distilled_proposals": _PROPOSAL_WEIGHT
            * (first * anchors).sum()
            / (scores * anchors).sum().clamp(min=1),
            "distilled_classes": _CLASS_WEIGHT * (second * rois).sum() / rois.sum().clamp(min=1),
        }

    def _kept_odds(self, logits: Tensor) -> Tensor:
        """The log-probability of each kept class, and last of everything else."""
        others = [i for i in range(logits.shape[-1]) if i not in self.kept]
        rest = logits[..., others].logsumexp(dim=-1, keepdim=True)
        return torch.cat([logits[..., self.kept], rest], dim=-1).log_softmax(dim=-1)


def _distance(deltas: Tensor, targets: Tensor) -> Tensor:
    return F.smooth_l1_loss(deltas, targets, beta=0.1, reduction="none").mean(dim=-1)
