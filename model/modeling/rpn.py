"""The region proposal network: a score and an oriented box for every anchor, and their ranking."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from skewbox.model.config import DetectorConfig, Selection
from skewbox.model.modeling.coders import PROPOSAL_CODERS, hull_sides
from skewbox.model.modeling.fpn import convolution
from skewbox.model.ops.nms import rotated_nms_mask
from skewbox.model.structures.detections import head_of, is_usable

_PRIOR = 0.01
_NEVER = -1e4


class AnchorOutputs(NamedTuple):
    """One level's anchors (N, 4), logits (B, N) and deltas (B, N, D), by row, column and anchor."""

    anchors: Tensor
    logits: Tensor
    deltas: Tensor

    @classmethod
    def join(cls, levels: Sequence["AnchorOutputs"]) -> "AnchorOutputs":
        anchors, logits, deltas = zip(*levels, strict=True)
        return cls(torch.cat(anchors), torch.cat(logits, dim=1), torch.cat(deltas, dim=1))


def cell_anchors(config: DetectorConfig, stride: int) -> list[tuple[float, float, float, float]]:
    """The anchors of the cell at the origin."""
    split = config.finest_anchor_split if stride == config.strides[0] else 1
    side = config.anchor_scale * stride / split
    offsets = [((i + 0.5) / split - 0.5) * stride for i in range(split)]
    return [
        (x, y, side / math.sqrt(ratio), side * math.sqrt(ratio))
        for y in offsets
        for x in offsets
        for ratio in config.anchor_ratios
    ]


class _AnchorGrid(nn.Module):
    """One level's anchors.

    Its constants are buffers, since a CUDA graph cannot capture a copy from the host.
    """

    cell: Tensor
    steps: Tensor

    def __init__(self, config: DetectorConfig, stride: int) -> None:
        super().__init__()
        self.register_buffer("cell", torch.tensor(cell_anchors(config, stride)), persistent=False)
        self.register_buffer("steps", torch.eye(2, 4) * stride, persistent=False)

    def forward(self, level: Tensor) -> Tensor:
        rows, columns = (torch.arange(n, device=level.device).float() for n in level.shape[2:])
        shifts = rows[:, None, None, None] * self.steps[1] + columns[:, None, None] * self.steps[0]
        return (shifts + self.cell).reshape(-1, 4)


class _Predictor(nn.Module):
    def __init__(self, *, channels: int, anchors: int, deltas: int, norm: bool) -> None:
        super().__init__()
        self.hidden = convolution(channels, channels, 3, norm=norm, relu=True)
        # For each anchor, a logit and then its deltas.
        self.output = nn.Conv2d(channels, anchors * (1 + deltas), 1)
        self.values = 1 + deltas
        nn.init.normal_(self.output.weight, std=0.01)
        bias = nn.init.zeros_(self.output.get_parameter("bias"))
        if norm:
            bias.data[:: self.values] = math.log(_PRIOR / (1 - _PRIOR))

    def forward(self, x: Tensor) -> Tensor:
        return self.output(self.hidden(x)).permute(0, 2, 3, 1).reshape(x.shape[0], -1, self.values)


class ProposalHead(nn.Module):
    def __init__(self, *, config: DetectorConfig) -> None:
        super().__init__()
        self.coder = PROPOSAL_CODERS[config.proposal_coding]
        self.anchors = nn.ModuleList(_AnchorGrid(config, stride) for stride in config.strides)
        shared = not config.normalised and config.finest_anchor_split == 1
        self.predictors = nn.ModuleList(
            _Predictor(
                channels=config.channels,
                anchors=len(cell_anchors(config, stride)),
                deltas=self.coder.size,
                norm=config.normalised,
            )
            for stride in (config.strides[:1] if shared else config.strides)
        )

    def forward(self, levels: Sequence[Tensor]) -> list[AnchorOutputs]:
        outputs = []
        for index, level in enumerate(levels):
            values = self.predictors[index % len(self.predictors)](level).float()
            outputs.append(
                AnchorOutputs(self.anchors[index](level), values[..., 0], values[..., 1:])
            )
        return outputs

    def best(self, levels: Sequence[AnchorOutputs], count: int) -> tuple[Tensor, Tensor]:
        """Boxes (B, levels, count, 5) and scores (B, levels, count) of the best anchors, in order.

        A level with too few is padded with scores of zero, so that the shapes are always the same.
        """
        kept = []
        for anchors, logits, deltas in levels:
            best, chosen = F.pad(logits, (0, count), value=_NEVER).topk(count, dim=1)
            chosen = chosen.clamp(max=logits.shape[1] - 1)
            # Look-ups by row leave `count` out of the graph's shapes, so the int8 one can vary it.
            firsts = torch.arange(logits.shape[0], device=logits.device)[:, None] * logits.shape[1]
            deltas = F.embedding(chosen + firsts, deltas.flatten(0, 1))
            kept.append((F.embedding(chosen, anchors), best, deltas))
        anchors, logits, deltas = (torch.stack(parts, dim=1) for parts in zip(*kept, strict=True))
        return self.coder.decode(anchors, deltas), logits.sigmoid()


def rank_proposals(boxes: Tensor, scores: Tensor, selection: Selection) -> tuple[Tensor, Tensor]:
    """Ranks a batch as `select_proposals` does: (B, K, 5) boxes and (B, K) scores, best first.

    Proposals that were not chosen come last, with a score of −1.
    """
    per_level, boxes, scores = scores.shape[2], boxes.flatten(1, 2), scores.flatten(1)
    usable = is_usable(boxes, scores, selection)
    boxes, scores, order = _best_first(boxes, scores, usable)
    if selection.rotated_proposal_nms:
        shapes, groups = boxes, head_of(boxes).long()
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
