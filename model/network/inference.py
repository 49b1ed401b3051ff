"""A detector rewritten for speed. It can no longer train, or load a checkpoint."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_weights

from skewbox.model.config import Precision
from skewbox.model.layers.sas import SpatialSelection
from skewbox.model.network.detector import Detector

_LAYERS = (nn.Conv1d, nn.Conv2d, nn.Linear, nn.LayerNorm)


def for_inference(detector: Detector, precision: Precision) -> Detector:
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


def _fold_norms(detector: Detector) -> None:
    """Finds, by running a tile, each batch norm that reads a convolution, and merges the two."""
    names = {module: name for name, module in detector.named_modules()}
    ran: list[Any] = []

    def record(module: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        ran.append((module, inputs[0], output))

    kinds = nn.Conv2d | nn.BatchNorm2d
    hooks = [module.register_forward_hook(record) for module in names if isinstance(module, kinds)]
    detector(torch.zeros(1, 64, 64, 3, dtype=torch.uint8))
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
