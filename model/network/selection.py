"""The choice of proposals with fixed shapes, so that a GPU need not report to the host."""

import torch
from torch import Tensor

from skewbox.model.config import Selection
from skewbox.model.detections import is_usable
from skewbox.model.network.coders import hull_sides
from skewbox.model.ops.nms import rotated_nms_mask


def rank_proposals(boxes: Tensor, scores: Tensor, selection: Selection) -> tuple[Tensor, Tensor]:
    """`detections.select_proposals` for a batch: (B, K, 5) boxes and (B, K) scores, best first.

    Proposals that were not chosen come last, with a score of −1.
    """
    per_level, boxes, scores = scores.shape[2], boxes.flatten(1, 2), scores.flatten(1)
    usable = is_usable(boxes, scores, selection)
    boxes, scores, order = _best_first(boxes, scores, usable)
    if selection.rotated_proposal_nms:
        shapes, groups = boxes, torch.zeros_like(order)
    else:
        shapes = torch.cat(
            [boxes[..., :2], hull_sides(boxes), torch.zeros_like(boxes[..., 4:])], dim=-1
        )
        groups = order // per_level
    keep = rotated_nms_mask(shapes, groups, usable.sum(dim=1), selection.proposal_max_iou)
    return _best_first(boxes, scores, keep)[:2]


def _best_first(boxes: Tensor, scores: Tensor, keep: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    ranked, order = scores.masked_fill(~keep, -1).sort(dim=1, descending=True, stable=True)
    return boxes.gather(1, order[..., None].expand_as(boxes)), ranked, order
