"""Eager PyTorch. On the CPU in float32, it is the reference for the exported graphs."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from skewbox.export.runtimes.device import DeviceRuntime
from skewbox.model.card import read_card
from skewbox.model.config import Precision
from skewbox.model.network.detector import Head, Trunk
from skewbox.model.network.inference import for_inference
from skewbox.model.weights import load_detector


class TorchRuntime(DeviceRuntime):
    backend = "torch"

    def __init__(self, folder: Path, precision: Precision = "fp32", device: str = "cpu") -> None:
        super().__init__(read_card(folder), precision, torch.device(device))
        detector = for_inference(load_detector(folder), precision)
        detector.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._trunk, self._head = Trunk(detector), Head(detector)

    def trunk(self, tiles: Tensor) -> Sequence[Tensor]:
        return self._trunk(tiles)

    def head(self, pyramid: Tensor, rois: Tensor, tile_shape: Tensor) -> Sequence[Tensor]:
        return self._head(pyramid, rois, tile_shape)
