"""An ImageNet network from timm, cut into a stem and four stages."""

from typing import Any

import timm
import torch
from torch import Tensor, nn

from skewbox.model.config import InputScaling
from skewbox.model.errors import ModelError


class Backbone(nn.Module):
    """Takes (B, H, W, 3) uint8 tiles to maps of strides 4, 8, 16 and 32."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, *, name: str, scaling: InputScaling, pretrained: bool) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(scaling.mean)[:, None, None], persistent=False)
        self.register_buffer(
            "deviation", torch.tensor(scaling.deviation)[:, None, None], persistent=False
        )
        network: Any = timm.create_model(name, pretrained=pretrained)
        stages: list[Any]
        if isinstance(network, timm.models.ResNet):
            stem = [network.conv1, network.bn1, network.act1, network.maxpool]
            stages = [network.layer1, network.layer2, network.layer3, network.layer4]
        elif name.startswith("mobilenetv4_conv"):
            # The fifth stage only widens the map for the classifier.
            stem, stages = [network.conv_stem, network.bn1], list(network.blocks[:4])
        else:
            raise ModelError(f"backbone {name} is neither a ResNet nor a MobileNetV4-Conv")
        self.stem = nn.Sequential(*stem)
        self.stages = nn.ModuleList(stages)
        with torch.no_grad():
            probe = self.eval()(torch.zeros(1, 32, 32, 3, dtype=torch.uint8))
        self.channels = [level.shape[1] for level in probe]
        self.train()

    def forward(self, tiles: Tensor) -> list[Tensor]:
        # TensorRT can do nothing with bytes but cast them, so the cast comes first.
        x = (tiles.float().permute(0, 3, 1, 2) - self.mean) / self.deviation
        x = self.stem(x.to(self.stem[0].get_parameter("weight").dtype))
        levels = []
        for stage in self.stages:
            x = stage(x)
            levels.append(x)
        return levels
