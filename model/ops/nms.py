"""Rotated NMS over a batch, as a mask, so that no shape depends on the data."""

import numpy as np
import torch
from torch import Tensor

from skewbox.model.structures.nms import rotated_nms


@torch.library.custom_op("skewbox::rotated_nms_mask", mutates_args=(), device_types="cpu")
def rotated_nms_mask(boxes: Tensor, groups: Tensor, counts: Tensor, max_iou: float) -> Tensor:
    """Which of `boxes` (B, N, 5), sorted best first, survive within their `groups` (B, N).

    Only each tile's first `counts` (B,) boxes take part.
    """
    keep = torch.zeros(groups.shape, dtype=torch.bool)
    for tile, count in enumerate(counts.tolist()):
        own_boxes, own_groups = boxes[tile, :count].numpy(), groups[tile, :count].numpy()
        keep[tile].numpy()[rotated_nms(own_boxes, np.zeros(count), own_groups, max_iou=max_iou)] = (
            True
        )
    return keep


@rotated_nms_mask.register_kernel("cuda")
def _with_triton(boxes: Tensor, groups: Tensor, counts: Tensor, max_iou: float) -> Tensor:
    from skewbox.model.ops.triton_kernels import launch_nms

    return launch_nms(boxes, groups, counts, max_iou)


@rotated_nms_mask.register_fake
def _shape(boxes: Tensor, groups: Tensor, counts: Tensor, max_iou: float) -> Tensor:
    return groups.new_empty(groups.shape, dtype=torch.bool)
