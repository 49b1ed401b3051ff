"""Oriented R-CNN, its two inference graphs, and its folding for speed."""

import copy
import math
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_weights

from skewbox.model.config import DetectorConfig, Precision
from skewbox.model.modeling.backbone import Backbone
from skewbox.model.modeling.blocks.ad3i import SpatialSelection
from skewbox.model.modeling.coders import decode_refinement
from skewbox.model.modeling.fpn import FeaturePyramid, NarrowRoiMaps, PyramidRoiMaps
from skewbox.model.modeling.roi_head import BoxHead
from skewbox.model.modeling.rpn import AnchorOutputs, ProposalHead
from skewbox.model.ops.roi_align import pack_levels
from skewbox.model.structures.detections import head_of

_LAYERS = (nn.Conv1d, nn.Conv2d, nn.Linear, nn.LayerNorm)


class _AddedHeads(nn.Module):
    """Both stages' heads for classes that were added to a model whose other weights stay fixed."""

    def __init__(self, config: DetectorConfig, class_count: int) -> None:
        super().__init__()
        self.proposal_head = ProposalHead(config=config)
        self.box_head = BoxHead(config=config, class_count=class_count)


class OrientedRcnn(nn.Module):
    def __init__(
        self, *, config: DetectorConfig, class_count: int, pretrained: bool = False
    ) -> None:
        super().__init__()
        self.config = config
        self.backbone = Backbone(
            name=config.backbone, scaling=config.input_scaling, pretrained=pretrained
        )
        self.pyramid = FeaturePyramid(config=config, backbone_channels=self.backbone.channels)
        self.roi_maps = (
            PyramidRoiMaps()
            if config.roi_channels is None
            else NarrowRoiMaps(
                finest_channels=self.backbone.channels[0],
                pyramid_channels=config.channels,
                channels=config.roi_channels,
            )
        )
        self.proposal_head = ProposalHead(config=config)
        self.class_count = class_count
        self.box_head = BoxHead(config=config, class_count=config.first_head_classes or class_count)
        self.added = nn.ModuleList(_AddedHeads(config, len(own)) for own in config.added_heads)
        if config.bounded_activations:
            for name in [name for name, part in self.named_modules() if type(part) is nn.ReLU]:
                self.set_submodule(name, nn.ReLU6(inplace=True))

    def forward(self, tiles: Tensor) -> tuple[Tensor, list[AnchorOutputs]]:
        """The RoI table and each level's raw outputs for (B, H, W, 3) uint8 tiles.

        H and W are multiples of 32.
        """
        table, levels = self.features(tiles)
        return table, self.proposal_head(levels)

    def features(self, tiles: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Computes what all heads share: the RoI table, and the pyramid's levels."""
        features = self.backbone(tiles)
        levels = self.pyramid(features)
        return pack_levels(self.roi_maps(features[0], levels)), levels

    @property
    def heads(self) -> list[Any]:
        """Each owner of a `proposal_head` and a `box_head`, oldest first."""
        return [self, *self.added]

    def with_heads(self, place: int) -> "OrientedRcnn":
        """Makes a detector of one of `heads` alone, which shares its weights with this one."""
        view, heads = copy.copy(self), self.heads[place]
        view._modules = dict(self._modules)
        view.proposal_head, view.box_head = heads.proposal_head, heads.box_head
        view.added = nn.ModuleList()
        return view


class Trunk(nn.Module):
    """Takes tiles to the pyramid table, and to each level's best proposals and their scores."""

    def __init__(self, detector: OrientedRcnn) -> None:
        super().__init__()
        self.detector = detector

    def forward(self, tiles: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        table, levels = self.detector.features(tiles)
        heads = self.detector.heads
        boxes, scores = self._best(heads[0].proposal_head, levels)
        for place, own in enumerate(heads[1:], start=1):
            added, added_scores = self._best(own.proposal_head, levels)
            # See `head_of`.
            added = torch.cat([added[..., :4], added[..., 4:] + place * math.tau], dim=-1)
            boxes, scores = torch.cat([boxes, added], 1), torch.cat([scores, added_scores], 1)
        return table, boxes, scores

    def _best(self, head: ProposalHead, levels: list[Tensor]) -> tuple[Tensor, Tensor]:
        config, ((anchors, logits, deltas), *coarser) = self.detector.config, head(levels)
        # Small objects crowd the finest level, so each place in its cells counts as a level.
        places = config.finest_anchor_split**2
        finest = [
            AnchorOutputs(anchors[i::places], logits[:, i::places], deltas[:, i::places])
            for i in range(places)
        ]
        return head.best([*finest, *coarser], config.selection.proposals_per_level)


class Head(nn.Module):
    """Takes the pyramid table and RoIs to refined boxes and class scores, less the background's."""

    to_classes: Tensor

    def __init__(self, detector: OrientedRcnn) -> None:
        super().__init__()
        self.box_head = detector.box_head
        self.added = nn.ModuleList(own.box_head for own in detector.heads[1:])
        first = range(self.box_head.classify.out_features - 1)
        outputs = [label for own in (first, *detector.config.added_heads) for label in own]
        # From the scores of all heads, end to end, to those of the classes.
        to_classes = torch.zeros(len(outputs), detector.class_count)
        for label, row in {label: row for row, label in enumerate(outputs)}.items():
            to_classes[row, label] = 1
        self.register_buffer("to_classes", to_classes, persistent=False)

    def forward(self, table: Tensor, rois: Tensor, tile_shape: Tensor) -> tuple[Tensor, Tensor]:
        pooled = self.box_head.pooled(table, rois, tile_shape)
        logits, deltas = self.box_head.predict(pooled, rois)
        scores = logits.softmax(dim=-1)[..., :-1]
        if len(self.added):
            owners = head_of(rois)[..., None]
            parts = [scores * (owners == 0)]
            for place, head in enumerate(self.added, start=1):
                logits, own = cast(BoxHead, head).predict(pooled, rois)
                parts.append(logits.softmax(dim=-1)[..., :-1] * (owners == place))
                deltas = torch.where(owners == place, own, deltas)
            scores = torch.cat(parts, dim=-1) @ self.to_classes
        boxes = decode_refinement(rois, deltas)
        last_pixel = torch.stack([tile_shape[1], tile_shape[0]]).to(boxes.dtype) - 1
        centres = torch.minimum(boxes[..., :2].clamp(min=0), last_pixel)
        return torch.cat([centres, boxes[..., 2:]], dim=-1), scores


def for_inference(detector: OrientedRcnn, precision: Precision) -> OrientedRcnn:
    """A copy with norms and SAS kernels folded.

    Only layers become half precision. Geometry, statistics and the FFT stay float32.
    """
    detector = copy.deepcopy(detector).cpu().eval().requires_grad_(False)
    _fold_norms(detector)
    for module in list(detector.modules()):
        if isinstance(module, SpatialSelection):
            module.fold()
    if precision == "fp16":
        for module in detector.modules():
            if isinstance(module, _LAYERS):
                module.half()
    return detector


def _fold_norms(detector: OrientedRcnn) -> None:
    """Finds, by running a tile, each batch norm that reads a convolution, and merges the two."""
    names = {module: name for name, module in detector.named_modules()}
    ran: list[Any] = []

    def record(module: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        ran.append((module, inputs[0], output))

    kinds = nn.Conv2d | nn.BatchNorm2d
    hooks = [module.register_forward_hook(record) for module in names if isinstance(module, kinds)]
    Trunk(detector)(torch.zeros(1, 64, 64, 3, dtype=torch.uint8))
    for hook in hooks:
        hook.remove()

    makers = {id(output): module for module, _, output in ran if isinstance(module, nn.Conv2d)}
    for norm, source, _ in ran:
        if isinstance(norm, nn.Conv2d) or (conv := makers.get(id(source))) is None:
            continue
        conv.weight, conv.bias = fuse_conv_bn_weights(
            conv.weight,
            conv.bias,
            norm.running_mean,
            norm.running_var,
            norm.eps,
            norm.weight,
            norm.bias,
        )
        # timm's norms carry their activation.
        detector.set_submodule(names[norm], getattr(norm, "act", nn.Identity()))
