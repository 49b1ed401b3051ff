"""The losses of both stages, in Oriented R-CNN's own form and in an overlap-aware one."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import Tensor

from skewbox.model.boxes import Floats, Ints
from skewbox.model.data.labelled import Objects
from skewbox.model.network.coders import decode_refinement, encode_refinement
from skewbox.model.network.detector import Detector
from skewbox.model.network.proposal_head import AnchorOutputs
from skewbox.model.network.selection import rank_proposals
from skewbox.model.overlap import paired_iou
from skewbox.model.training.anchor_targets import (
    BACKGROUND,
    IGNORED,
    match_by_alignment,
    match_by_hull,
)
from skewbox.model.training.recipe import Recipe
from skewbox.model.training.roi_targets import sample_rois

_SAMPLED_ANCHORS = 256


class Objective:
    """Turns the detector's raw outputs for a batch into named losses."""

    def __init__(self, *, detector: Detector, recipe: Recipe) -> None:
        self.detector, self.recipe = detector, recipe
        self.coder = detector.proposal_head.coder
        self.size = detector.config.training_size
        self.selection = detector.config.selection.model_copy(
            update={
                "min_proposal_score": 0.0,
                "min_proposal_side": 0.0,
                "proposal_max_iou": recipe.proposal_max_iou,
            }
        )

    def __call__(
        self,
        table: Tensor,
        levels: Sequence[AnchorOutputs],
        truth: Sequence[Objects],
        rng: np.random.Generator,
    ) -> dict[str, Tensor]:
        outputs = AnchorOutputs(
            torch.cat([level.anchors for level in levels]),
            torch.cat([level.logits for level in levels], dim=1),
            torch.cat([level.deltas for level in levels], dim=1),
        )
        if self.recipe.overlap_aware:
            first = self._aligned_proposal_losses(outputs, truth)
        else:
            first = self._sampled_proposal_losses(outputs, truth, rng)
        return first | self._head_losses(table, self._proposals(levels), truth, rng)

    def _sampled_proposal_losses(
        self, outputs: AnchorOutputs, truth: Sequence[Objects], rng: np.random.Generator
    ) -> dict[str, Tensor]:
        matches = np.stack([match_by_hull(_host(outputs.anchors), own, self.size) for own in truth])
        for row in matches:
            row[rng.permutation(np.flatnonzero(row >= 0))[_SAMPLED_ANCHORS // 2 :]] = IGNORED
            room = _SAMPLED_ANCHORS - np.count_nonzero(row >= 0)
            row[rng.permutation(np.flatnonzero(row == BACKGROUND))[room:]] = IGNORED
        used = matches != IGNORED
        score = F.binary_cross_entropy_with_logits(
            outputs.logits[torch.from_numpy(used)],
            _like(matches[used] >= 0, outputs.logits),
            reduction="sum",
        )
        anchors, deltas, boxes = _positives(outputs, matches, truth)
        box = self.coder.distance(deltas, self.coder.encode(anchors, boxes), beta=1 / 9).sum()
        count = max(int(used.sum()), 1)
        return {"proposal_score": score / count, "proposal_box": box / count}

    def _aligned_proposal_losses(
        self, outputs: AnchorOutputs, truth: Sequence[Objects]
    ) -> dict[str, Tensor]:
        anchors = _host(outputs.anchors)
        spacings = np.sqrt(anchors[:, 2] * anchors[:, 3]) / self.detector.config.anchor_scale
        proposals = _host(self.coder.decode(outputs.anchors, outputs.deltas.detach()))
        scores = outputs.logits.sigmoid()
        by_row = np.argsort(anchors[:, 1], kind="stable")
        pairs = [
            match_by_alignment(
                anchors, by_row, spacings, own_proposals, own_scores, own.boxes, own.difficult
            )
            for own_proposals, own_scores, own in zip(proposals, _host(scores), truth, strict=True)
        ]
        matches, ious = (np.stack(values) for values in zip(*pairs, strict=True))

        # Quality focal loss: a proposal's score learns its own IoU.
        quality = _like(np.where(matches >= 0, 0.25 + 0.75 * ious, 0), scores)
        entropy = F.binary_cross_entropy_with_logits(outputs.logits, quality, reduction="none")
        score = (entropy * (scores - quality) ** 2 * _like(matches != IGNORED, scores)).sum()

        positive_anchors, deltas, boxes = _positives(outputs, matches, truth)
        box = self.coder.distance(deltas, self.coder.encode(positive_anchors, boxes), beta=0.03)
        overlap = gaussian_distance(self.coder.decode(positive_anchors, deltas), boxes)
        # The floor keeps a nearly empty batch from taking an outsized step.
        count = max(len(boxes), 16 * len(truth))
        return {
            "proposal_score": 2 * score / count,
            "proposal_box": (0.5 * box + overlap).sum() / count,
        }

    @torch.no_grad()
    def _proposals(self, levels: Sequence[AnchorOutputs]) -> list[Floats]:
        best = self.detector.proposal_head.best(levels, self.recipe.proposals_per_level)
        ranked = (
            _host(t[:, : self.selection.max_proposals])
            for t in rank_proposals(*best, self.selection)
        )
        return [boxes[scores >= 0] for boxes, scores in zip(*ranked, strict=True)]

    def _head_losses(
        self,
        table: Tensor,
        proposals: Sequence[Floats],
        truth: Sequence[Objects],
        rng: np.random.Generator,
    ) -> dict[str, Tensor]:
        samples = [
            sample_rois(*own, self.recipe.rois, rng) for own in zip(proposals, truth, strict=True)
        ]
        rois = _like(np.stack([sample.rois for sample in samples]), table)
        tile_shape = torch.tensor([self.size, self.size], device=table.device)
        logits, deltas = self.detector.box_head(table, rois, tile_shape)

        labels = torch.from_numpy(np.stack([sample.labels for sample in samples])).to(table.device)
        positive, used = labels >= 0, labels != IGNORED
        boxes = _like(np.stack([sample.boxes for sample in samples]), table)[positive]
        rois, deltas = rois[positive], deltas[positive]
        box = F.smooth_l1_loss(deltas, encode_refinement(rois, boxes), reduction="sum")
        foreground, count = positive.float(), used.sum().clamp(min=1)
        if self.recipe.overlap_aware:
            refined = decode_refinement(rois, deltas)
            # The class score learns how well the refined box fits, since that box is the answer.
            fit = (paired_iou(_host(refined), _host(boxes)) - 0.3) / 0.4
            foreground[positive] = _like(fit.clip(0, 1), table)
            box = 0.5 * box + 4 * gaussian_distance(refined, boxes).sum()
            count = count / 2
        log_odds = logits.log_softmax(dim=-1)
        own_class = log_odds.gather(-1, labels.clamp(min=0)[..., None])[..., 0]
        entropy = -(foreground * own_class + (1 - foreground) * log_odds[..., -1])
        return {"class": entropy[used].sum() / count, "box": box / used.sum().clamp(min=1)}


def gaussian_distance(first: Tensor, second: Tensor) -> Tensor:
    """Hellinger distance, in [0, 1], between boxes read as Gaussians: a smooth stand-in for IoU."""
    (xx1, yy1, xy1), (xx2, yy2, xy2) = _covariance(first), _covariance(second)
    xx, yy, xy = (xx1 + xx2) / 2, (yy1 + yy2) / 2, (xy1 + xy2) / 2
    dx, dy = (first[:, :2] - second[:, :2]).unbind(1)
    own = first[:, 2:4].clamp(min=0.5).prod(1) * second[:, 2:4].clamp(min=0.5).prod(1) / 144
    determinant = torch.maximum(xx * yy - xy * xy, own)
    shift = (yy * dx * dx + xx * dy * dy - 2 * xy * dx * dy) / (8 * determinant)
    bhattacharyya = shift.clamp(min=0) + (determinant / own).log() / 2
    return (1 - torch.exp(-bhattacharyya) + 1e-4).sqrt()


def _covariance(boxes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    along, across = (boxes[:, 2:4].clamp(min=0.5) ** 2 / 12).unbind(1)
    cos, sin = boxes[:, 4].cos(), boxes[:, 4].sin()
    return (
        along * cos * cos + across * sin * sin,
        along * sin * sin + across * cos * cos,
        (along - across) * cos * sin,
    )


def _positives(
    outputs: AnchorOutputs, matches: Ints, truth: Sequence[Objects]
) -> tuple[Tensor, Tensor, Tensor]:
    """The anchor, predicted deltas and true box of every positive match."""
    crops, anchors = (torch.from_numpy(index) for index in np.nonzero(matches >= 0))
    boxes = np.concatenate(
        [own.boxes[row[row >= 0]] for own, row in zip(truth, matches, strict=True)]
    )
    return outputs.anchors[anchors], outputs.deltas[crops, anchors], _like(boxes, outputs.deltas)


def _host(values: Tensor) -> Floats:
    return values.detach().cpu().double().numpy()


def _like(values: ArrayLike, neighbour: Tensor) -> Tensor:
    return torch.as_tensor(np.asarray(values), dtype=torch.float32, device=neighbour.device)
