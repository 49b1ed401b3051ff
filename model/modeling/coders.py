"""Between boxes and the numbers that the two heads regress.

Along the last axis, anchors are ``(cx, cy, width, height)`` and boxes follow
`skewbox.model.structures.boxes`.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from skewbox.model.config import ProposalCoding

MAX_LOG_SCALE = math.log(1000 / 16)
_TINY = 1e-6


def _wrap(angle: Tensor, period: float) -> Tensor:
    """The equivalent angle in [−period/2, period/2)."""
    return angle - period * torch.floor(angle / period + 0.5)


def _canonical(cx: Tensor, cy: Tensor, w: Tensor, h: Tensor, angle: Tensor) -> Tensor:
    angle = _wrap(torch.where(w >= h, angle, angle + math.pi / 2), math.pi)
    return torch.stack([cx, cy, torch.maximum(w, h), torch.minimum(w, h), angle], dim=-1)


def _scaled(size: Tensor, log_scale: Tensor) -> Tensor:
    return size * log_scale.clamp(-MAX_LOG_SCALE, MAX_LOG_SCALE).exp()


def hull_sides(boxes: Tensor) -> Tensor:
    """The width and height of the upright rectangle round each box."""
    w, h, angle = boxes[..., 2:].unbind(-1)
    cos, sin = angle.cos().abs(), angle.sin().abs()
    return torch.stack([w * cos + h * sin, w * sin + h * cos], dim=-1)


class UprightCoder:
    """Faster R-CNN's four deltas of a box's upright hull."""

    size = 4

    def encode(self, anchors: Tensor, boxes: Tensor) -> Tensor:
        shift = (boxes[..., :2] - anchors[..., :2]) / anchors[..., 2:]
        return torch.cat([shift, (hull_sides(boxes) / anchors[..., 2:]).log()], dim=-1)

    def decode(self, anchors: Tensor, deltas: Tensor) -> Tensor:
        cx, cy, width, height = self._decode_hull(anchors, deltas)
        return _canonical(cx, cy, width, height, 0 * cx)

    def distance(self, deltas: Tensor, targets: Tensor, beta: float) -> Tensor:
        """The regression loss of each row."""
        return F.smooth_l1_loss(deltas, targets, beta=beta, reduction="none").sum(-1)

    @staticmethod
    def _decode_hull(anchors: Tensor, deltas: Tensor) -> tuple[Tensor, ...]:
        centre = anchors[..., :2] + deltas[..., :2] * anchors[..., 2:]
        return *centre.unbind(-1), *_scaled(anchors[..., 2:], deltas[..., 2:4]).unbind(-1)


class MidpointCoder(UprightCoder):
    """The hull, and the offsets α and β of the top and right vertices from its edges' midpoints."""

    size = 6

    def encode(self, anchors: Tensor, boxes: Tensor) -> Tensor:
        w, h, angle = boxes[..., 2:].unbind(-1)
        # Turn the description to an angle in [−π/2, 0), where the same corner is always on top.
        angle = _wrap(angle, math.pi)
        rising = angle < 0
        w, h = torch.where(rising, w, h), torch.where(rising, h, w)
        angle = torch.where(rising, angle, angle - math.pi / 2)
        cos, sin = angle.cos(), angle.sin()
        offsets = torch.stack([w * cos + h * sin, w * sin + h * cos], dim=-1) / 2
        alpha, beta = (offsets / hull_sides(boxes)).unbind(-1)
        return torch.cat([super().encode(anchors, boxes), self._pack(alpha, beta)], dim=-1)

    def decode(self, anchors: Tensor, deltas: Tensor) -> Tensor:
        cx, cy, width, height = self._decode_hull(anchors, deltas)
        alpha, beta = (offset.clamp(-0.5, 0.5) for offset in self._unpack(deltas[..., 4:]))
        top = torch.stack([alpha * width, -height / 2], dim=-1)  # EuPea paper, eq. 10–11
        right = torch.stack([width / 2, beta * height], dim=-1)
        # Stretching the shorter diagonal to the longer makes the parallelogram a rectangle.
        top_length, right_length = _length(top), _length(right)
        radius = torch.maximum(top_length, right_length)
        top, right = top * (radius / top_length), right * (radius / right_length)
        side = right - top
        angle = torch.atan(side[..., 1] / side[..., 0].clamp(min=_TINY))
        return _canonical(cx, cy, _length(side)[..., 0], _length(right + top)[..., 0], angle)

    def _pack(self, alpha: Tensor, beta: Tensor) -> Tensor:
        return torch.stack([alpha, beta], dim=-1) * 2

    def _unpack(self, deltas: Tensor) -> tuple[Tensor, Tensor]:
        return deltas[..., 0] / 2, deltas[..., 1] / 2


class SignedMidpointCoder(MidpointCoder):
    """Midpoint offsets as α − β, |α + β| and a logit for the sign of α + β.

    As a box turns through upright, α and β jump together from ½ to −½. A regressor that is unsure
    of the side answers in between, which is a diamond. Here only the sign jumps, between two
    descriptions of the same box.
    """

    size = 7

    def distance(self, deltas: Tensor, targets: Tensor, beta: float) -> Tensor:
        magnitude, is_positive = targets[..., 5], (targets[..., 6] > 0).to(deltas.dtype)
        sign = F.binary_cross_entropy_with_logits(deltas[..., 6], is_positive, reduction="none")
        # The sign changes nothing at either end of the magnitude's range.
        matters = 2 * magnitude * (1 - magnitude)
        return super().distance(deltas[..., :6], targets[..., :6], beta) + matters * sign

    def _pack(self, alpha: Tensor, beta: Tensor) -> Tensor:
        return torch.stack([alpha - beta, (alpha + beta).abs(), alpha + beta], dim=-1)

    def _unpack(self, deltas: Tensor) -> tuple[Tensor, Tensor]:
        difference, magnitude, sign = deltas.unbind(-1)
        total = torch.where(sign > 0, magnitude, -magnitude)
        return (total + difference) / 2, (total - difference) / 2


def _length(vectors: Tensor) -> Tensor:
    return ((vectors * vectors).sum(-1, keepdim=True) + _TINY**2).sqrt()


PROPOSAL_CODERS: dict[ProposalCoding, UprightCoder] = {
    "upright": UprightCoder(),
    "midpoint": MidpointCoder(),
    "signed-midpoint": SignedMidpointCoder(),
}

_REFINEMENT_SCALES = (0.1, 0.1, 0.2, 0.2, 0.1)


def encode_refinement(rois: Tensor, boxes: Tensor) -> Tensor:
    """Encodes deltas in the RoI's own frame, to whichever description of the box turns least."""
    cx, cy, w, h, angle = rois.unbind(-1)
    dx, dy, cos, sin = boxes[..., 0] - cx, boxes[..., 1] - cy, angle.cos(), angle.sin()
    turn = boxes[..., 4] - angle
    swap = _wrap(turn, math.pi).abs() > math.pi / 4
    sides = torch.where(swap[..., None], boxes[..., 2:4].flip(-1), boxes[..., 2:4])
    deltas = [
        (dx * cos + dy * sin) / w,
        (dy * cos - dx * sin) / h,
        (sides[..., 0] / w).log(),
        (sides[..., 1] / h).log(),
        _wrap(turn, math.pi / 2),
    ]
    return torch.stack([d / s for d, s in zip(deltas, _REFINEMENT_SCALES, strict=True)], dim=-1)


def decode_refinement(rois: Tensor, deltas: Tensor) -> Tensor:
    cx, cy, w, h, angle = rois.unbind(-1)
    scaled = zip(deltas.unbind(-1), _REFINEMENT_SCALES, strict=True)
    along, across, log_w, log_h, turn = (delta * scale for delta, scale in scaled)
    along, across, cos, sin = along * w, across * h, angle.cos(), angle.sin()
    cx, cy = cx + along * cos - across * sin, cy + along * sin + across * cos
    return _canonical(cx, cy, _scaled(w, log_w), _scaled(h, log_h), angle + turn)
