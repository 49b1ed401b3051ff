"""ONNX Runtime on the CPU, with one stream for each core. A lone tile borrows the idle cores."""

import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from skewbox.export.runtimes.base import TileResult, TrunkOutputs, TwoStageRuntime
from skewbox.export.runtimes.sessions import Sessions
from skewbox.model.boxes import Floats, Ints, Pixels
from skewbox.model.card import graph_files, model_file, read_card
from skewbox.model.config import Precision
from skewbox.model.onnx_runtime import onnxruntime

# RoIs are refined a few at a time, so that what is sampled for them stays in the cache.
_SAMPLES_AT_ONCE = 6_300_000
_MAX_THREADS = 8


class OnnxCpuRuntime(TwoStageRuntime):
    sessions_type = Sessions

    def __init__(self, folder: Path, precision: Precision = "fp32") -> None:
        self.precision = precision
        self.card, self._sessions = read_card(folder), self.sessions_type()
        self.backend, self.streams = self._sessions.backend, self._sessions.streams
        config = self.card.detector
        self._trunk, head = (model_file(folder, name) for name in graph_files(precision))
        self._sessions.read(self._trunk)
        self._head: onnxruntime.InferenceSession = self._sessions.open(head)
        points = (config.roi_size * config.roi_samples) ** 2
        samples = points * (config.roi_channels or config.channels)
        self._rois_at_once = max(1, _SAMPLES_AT_ONCE // samples)
        self._lone_threads = min(self.streams, _MAX_THREADS)
        # Threads change how a sum over the whole tile rounds, but not how a convolution does.
        self._trunk_takes_threads = config.dual_domain == config.eupea == "none"
        self._busy: set[int] = set()

    def detect(self, tiles: Pixels) -> list[TileResult]:
        self._busy.add(threading.get_ident())
        try:
            return super().detect(tiles)
        finally:
            self._busy.discard(threading.get_ident())

    def run_trunk(self, tiles: Pixels) -> TrunkOutputs:
        batch, height, width, _ = tiles.shape
        threads = self._threads() if self._trunk_takes_threads else 1
        trunk = self._sessions.get(self._trunk, threads, batch=batch, height=height, width=width)
        return TrunkOutputs(*self._sessions.run(trunk, {"tiles": tiles}))

    def run_head(self, pyramid: Floats, rois: Floats, tile_shape: Ints) -> tuple[Floats, Floats]:
        def refine(some: Floats) -> list[Any]:
            inputs = {"pyramid": pyramid, "rois": some, "tile_shape": tile_shape}
            return self._sessions.run(self._head, inputs)

        parts = np.array_split(rois, max(1, -(-rois.shape[1] // self._rois_at_once)), axis=1)
        threads = min(self._threads(), len(parts))
        with ThreadPoolExecutor(threads) as pool:
            refined = pool.map(refine, parts) if threads > 1 else map(refine, parts)
            boxes, class_scores = (np.concatenate(own, 1) for own in zip(*refined, strict=True))
        return boxes, class_scores

    def _threads(self) -> int:
        return self._lone_threads if len(self._busy) <= 1 else 1
