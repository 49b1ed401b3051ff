"""Eager PyTorch on the CPU in float32: the reference for every other backend."""

from pathlib import Path

import torch

from skewbox.export.runtimes.base import HostRuntime, TrunkOutputs
from skewbox.model.boxes import Floats, Ints, Pixels
from skewbox.model.card import read_card
from skewbox.model.network.detector import Head, Trunk
from skewbox.model.weights import load_detector


class TorchRuntime(HostRuntime):
    backend = "torch"
    # PyTorch spreads each call over the cores itself.
    streams = 1

    def __init__(self, folder: Path) -> None:
        self.card = read_card(folder)
        detector = load_detector(folder)
        self._trunk, self._head = Trunk(detector), Head(detector)

    @torch.inference_mode()
    def run_trunk(self, tiles: Pixels) -> TrunkOutputs:
        return TrunkOutputs(*(output.numpy() for output in self._trunk(torch.from_numpy(tiles))))

    @torch.inference_mode()
    def run_head(self, pyramid: Floats, rois: Floats, tile_shape: Ints) -> tuple[Floats, Floats]:
        boxes, class_scores = self._head(*map(torch.from_numpy, (pyramid, rois, tile_shape)))
        return boxes.numpy(), class_scores.numpy()
