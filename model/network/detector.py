"""Oriented R-CNN, and its two inference graphs."""

import torch
from torch import Tensor, nn

from skewbox.model.config import DetectorConfig
from skewbox.model.network.backbone import Backbone
from skewbox.model.network.box_head import BoxHead
from skewbox.model.network.coders import decode_refinement
from skewbox.model.network.proposal_head import AnchorOutputs, ProposalHead
from skewbox.model.network.pyramid import FeaturePyramid, NarrowRoiMaps, PyramidRoiMaps
from skewbox.model.ops.roi_align import pack_levels


class Detector(nn.Module):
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
        self.box_head = BoxHead(config=config, class_count=class_count)
        if config.bounded_activations:
            for name in [name for name, part in self.named_modules() if type(part) is nn.ReLU]:
                self.set_submodule(name, nn.ReLU6(inplace=True))

    def forward(self, tiles: Tensor) -> tuple[Tensor, list[AnchorOutputs]]:
        """The RoI table and each level's raw outputs for (B, H, W, 3) uint8 tiles.

        H and W are multiples of 32.
        """
        features = self.backbone(tiles)
        levels = self.pyramid(features)
        return pack_levels(self.roi_maps(features[0], levels)), self.proposal_head(levels)


class Trunk(nn.Module):
    """Tiles to the pyramid table, and each level's best proposals and their scores."""

    def __init__(self, detector: Detector) -> None:
        super().__init__()
        self.detector = detector

    def forward(self, tiles: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        table, outputs = self.detector(tiles)
        config, (anchors, logits, deltas) = self.detector.config, outputs[0]
        # Small objects crowd the finest level, so each place in its cells counts as a level.
        places = config.finest_anchor_split**2
        finest = [
            AnchorOutputs(anchors[i::places], logits[:, i::places], deltas[:, i::places])
            for i in range(places)
        ]
        count = config.selection.proposals_per_level
        return table, *self.detector.proposal_head.best([*finest, *outputs[1:]], count)


class Head(nn.Module):
    """The pyramid table and RoIs to refined boxes and class scores, without the background's."""

    def __init__(self, detector: Detector) -> None:
        super().__init__()
        self.box_head = detector.box_head

    def forward(self, table: Tensor, rois: Tensor, tile_shape: Tensor) -> tuple[Tensor, Tensor]:
        logits, deltas = self.box_head(table, rois, tile_shape)
        boxes = decode_refinement(rois, deltas)
        last_pixel = torch.stack([tile_shape[1], tile_shape[0]]).to(boxes.dtype) - 1
        centres = torch.minimum(boxes[..., :2].clamp(min=0), last_pixel)
        return torch.cat([centres, boxes[..., 2:]], dim=-1), logits.softmax(dim=-1)[..., :-1]
