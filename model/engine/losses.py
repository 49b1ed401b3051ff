"""The losses of both stages, in Oriented R-CNN's own form and in an overlap-aware one."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import Tensor

from skewbox.model.data.augmentation import Crop
from skewbox.model.data.samples import Objects
from skewbox.model.engine.assigners import (
    BACKGROUND,
    IGNORED,
    RoiTargets,
    label_fits,
    match_by_alignment,
    match_by_hull,
    sample_rois,
)
from skewbox.model.engine.recipe import Recipe
from skewbox.model.modeling.coders import decode_refinement, encode_refinement
from skewbox.model.modeling.detector import OrientedRcnn
from skewbox.model.modeling.rpn import AnchorOutputs, rank_proposals
from skewbox.model.structures.boxes import Flags, Floats, Ints
from skewbox.model.structures.iou import iou_matrix

_SAMPLED_ANCHORS = 256
# Where labels are partial, an anchor that scores over this may be on an unlabelled object,
_DOUBTFUL_SCORE = 0.1
# unless its proposal overlaps, by this much, an RoI that is this unlikely to be one.
_SAME_ROI_IOU, _UNLIKELY = 0.4, 0.3


class Objective:
    """Turns the detector's raw outputs for a batch into named losses."""

    def __init__(self, *, detector: OrientedRcnn, recipe: Recipe) -> None:
        self.detector, self.recipe = detector, recipe
        self.coder = detector.proposal_head.coder
        self.size = detector.config.training_size
        self.class_count = detector.box_head.classify.out_features - 1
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
        crops: Sequence[Crop],
        rng: np.random.Generator,
    ) -> dict[str, Tensor]:
        outputs, truth = AnchorOutputs.join(levels), [crop.objects for crop in crops]
        proposals = _host(self.coder.decode(outputs.anchors, outputs.deltas.detach()))
        scores = _host(outputs.logits.sigmoid())
        if self.recipe.overlap_aware:
            matches, ious = self._aligned_matches(outputs, proposals, scores, truth)
        else:
            matches = self._sampled_matches(outputs, truth, rng)

        samples = [
            sample_rois(*own, self.recipe.rois, rng)
            for own in zip(self._proposals(levels), truth, strict=True)
        ]
        targets = RoiTargets.stack(samples)
        rois = _like(targets.rois, table)
        tile_shape = torch.tensor([self.size, self.size], device=table.device)
        logits, deltas = self.detector.box_head(table, rois, tile_shape)
        unlabelled = np.stack(
            [c.unlabelled(r, self.class_count) for c, r in zip(crops, targets.rois, strict=True)]
        )
        losses = self._head_losses(logits, deltas, targets, unlabelled)

        odds = (_host(logits.softmax(dim=-1))[..., :-1] * unlabelled).sum(axis=-1)
        explained = (targets.labels >= 0) | ((targets.labels == BACKGROUND) & (odds < _UNLIKELY))
        doubtful = np.stack(
            [
                self._doubtful_anchors(crop, proposals[i], scores[i], targets.rois[i][explained[i]])
                for i, crop in enumerate(crops)
            ]
        )
        matches[doubtful & (matches == BACKGROUND)] = IGNORED
        if self.recipe.overlap_aware:
            return self._aligned_proposal_losses(outputs, matches, ious, truth) | losses
        return self._sampled_proposal_losses(outputs, matches, truth) | losses

    def _doubtful_anchors(
        self, crop: Crop, proposals: Floats, scores: Floats, explained: Floats
    ) -> Flags:
        """Flags anchors that may be on unlabelled objects.

        The first stage knows no classes, so the second says what may be an unlabelled object.
        """
        doubtful = (scores > _DOUBTFUL_SCORE) & (not crop.is_fully_labelled)
        boxes = proposals[doubtful]
        is_explained = (iou_matrix(boxes, explained) > _SAME_ROI_IOU).any(axis=1)
        doubtful[doubtful] = crop.unlabelled(boxes, self.class_count).any(axis=1) & ~is_explained
        return doubtful

    def _sampled_matches(
        self, outputs: AnchorOutputs, truth: Sequence[Objects], rng: np.random.Generator
    ) -> Ints:
        matches = np.stack([match_by_hull(_host(outputs.anchors), own, self.size) for own in truth])
        for row in matches:
            row[rng.permutation(np.flatnonzero(row >= 0))[_SAMPLED_ANCHORS // 2 :]] = IGNORED
            room = _SAMPLED_ANCHORS - np.count_nonzero(row >= 0)
            row[rng.permutation(np.flatnonzero(row == BACKGROUND))[room:]] = IGNORED
        return matches

    def _sampled_proposal_losses(
        self, outputs: AnchorOutputs, matches: Ints, truth: Sequence[Objects]
    ) -> dict[str, Tensor]:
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

    def _aligned_matches(
        self, outputs: AnchorOutputs, proposals: Floats, scores: Floats, truth: Sequence[Objects]
    ) -> tuple[Ints, Floats]:
        anchors = _host(outputs.anchors)
        spacings = np.sqrt(anchors[:, 2] * anchors[:, 3]) / self.detector.config.anchor_scale
        by_row = np.argsort(anchors[:, 1], kind="stable")
        pairs = [
            match_by_alignment(anchors, by_row, spacings, p, s, t.boxes, t.difficult, t.upright)
            for p, s, t in zip(proposals, scores, truth, strict=True)
        ]
        matches, ious = (np.stack(values) for values in zip(*pairs, strict=True))
        return matches, ious

    def _aligned_proposal_losses(
        self, outputs: AnchorOutputs, matches: Ints, ious: Floats, truth: Sequence[Objects]
    ) -> dict[str, Tensor]:
        scores = outputs.logits.sigmoid()
        # Quality focal loss: a proposal's score learns its own IoU.
        quality = _like(np.where(matches >= 0, 0.25 + 0.75 * ious, 0), scores)
        entropy = F.binary_cross_entropy_with_logits(outputs.logits, quality, reduction="none")
        score = (entropy * (scores - quality) ** 2 * _like(matches != IGNORED, scores)).sum()

        positive_anchors, deltas, boxes = _positives(outputs, matches, truth)
        box = self.coder.distance(deltas, self.coder.encode(positive_anchors, boxes), beta=0.03)
        overlap = gaussian_distance(self.coder.decode(positive_anchors, deltas), boxes)
        # The floor keeps a nearly empty batch from taking an outsized step.
        count = max(int((matches >= 0).sum()), 16 * len(truth))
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
        self, logits: Tensor, deltas: Tensor, targets: RoiTargets, unlabelled: Flags
    ) -> dict[str, Tensor]:
        labels = torch.from_numpy(targets.labels).to(logits.device)
        positive, used, chosen = labels >= 0, labels != IGNORED, targets.labels >= 0
        rois, boxes = _like(targets.rois[chosen], logits), _like(targets.boxes[chosen], logits)
        deltas, upright = deltas[positive], targets.upright[chosen]
        box = F.smooth_l1_loss(deltas, encode_refinement(rois, boxes), reduction="none").sum(-1)
        foreground, count = positive.float(), used.sum().clamp(min=1)
        if self.recipe.overlap_aware:
            refined = decode_refinement(rois, deltas)
            # The class score learns how well the refined box fits, since that box is the answer.
            fit = (label_fits(_host(refined), _host(boxes), upright) - 0.3) / 0.4
            foreground[positive] = _like(fit.clip(0, 1), logits)
            box = 0.5 * box + 4 * gaussian_distance(refined, boxes)
            count = count / 2
        log_odds = logits.log_softmax(dim=-1)
        own_class = log_odds.gather(-1, labels.clamp(min=0)[..., None])[..., 0]
        # An RoI with no label is background, or any class that its image leaves unlabelled.
        allowed = np.pad(
            unlabelled & ~chosen[..., None], [(0, 0), (0, 0), (0, 1)], constant_values=1
        )
        no_object = log_odds.masked_fill(_like(allowed, logits) == 0, -torch.inf).logsumexp(dim=-1)
        entropy = -(foreground * own_class + (1 - foreground) * no_object)
        box = (box * _like(~upright, box)).sum()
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
    """The anchor, predicted deltas and true box of every match whose label has a shape."""
    shaped = matches >= 0
    for flags, row, own in zip(shaped, matches, truth, strict=True):
        flags[flags] = ~own.upright[row[flags]]
    crops, anchors = (torch.from_numpy(index) for index in np.nonzero(shaped))
    boxes = np.concatenate(
        [own.boxes[row[flags]] for flags, row, own in zip(shaped, matches, truth, strict=True)]
    )
    return outputs.anchors[anchors], outputs.deltas[crops, anchors], _like(boxes, outputs.deltas)


def _host(values: Tensor) -> Floats:
    return values.detach().cpu().double().numpy()


def _like(values: ArrayLike, neighbour: Tensor) -> Tensor:
    return torch.as_tensor(np.asarray(values), dtype=torch.float32, device=neighbour.device)
