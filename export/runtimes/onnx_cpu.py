"""Our own network on ONNX Runtime's CPU provider."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from skewbox.export.runtimes.base import TileResult, TrunkOutputs, TwoStageRuntime
from skewbox.export.runtimes.sessions import Sessions, check_graph
from skewbox.model.boxes import Floats, Ints, Pixels
from skewbox.model.card import POOLED_HEAD_FILE, graph_files, model_file, read_card
from skewbox.model.config import Precision
from skewbox.model.pooling import pool_rois

# RoIs are refined a few at a time, so that what is sampled for them stays in the cache.
_SAMPLES_AT_ONCE, _ROIS_AT_ONCE = 6_300_000, 256


class OnnxCpuRuntime(TwoStageRuntime):
    sessions_type = Sessions

    def __init__(self, folder: Path, precision: Precision = "fp32") -> None:
        self.precision = precision
        self.card, self._sessions = read_card(folder), self.sessions_type()
        self.backend, self.streams = self._sessions.backend, self._sessions.streams
        self._pools = self.backend == "onnxruntime" and (folder / POOLED_HEAD_FILE).is_file()
        self._trunk, head = (model_file(folder, name) for name in graph_files(precision))
        head = folder / POOLED_HEAD_FILE if self._pools else head
        # Other machines and backends run these, so a folder without them is not whole.
        for path in {model_file(folder, name) for name in graph_files()} - {self._trunk, head}:
            check_graph(path)
        self._sessions.read(self._trunk)
        self._head = self._sessions.open(head)

    def detect(self, tiles: Pixels) -> list[TileResult]:
        with self._sessions.stream():
            return super().detect(tiles)

    def run_trunk(self, tiles: Pixels) -> TrunkOutputs:
        config, (batch, height, width, _) = self.card.detector, tiles.shape
        # Threads change how a sum over the whole tile rounds, but not how a convolution does.
        threads = self._sessions.threads() if config.dual_domain == config.eupea == "none" else 1
        trunk = self._sessions.get(self._trunk, threads, batch=batch, height=height, width=width)
        return TrunkOutputs(*self._sessions.run(trunk, {"tiles": tiles}))

    def run_head(self, pyramid: Floats, rois: Floats, tile_shape: Ints) -> tuple[Floats, Floats]:
        def refine(some: Floats) -> list[Any]:
            features = {"pyramid": pyramid}
            if self._pools:
                tiles = zip(pyramid, some, strict=True)
                pooled = [pool_rois(*own, tile_shape, self.card.detector) for own in tiles]
                features = {"pooled": np.stack(pooled) if len(pooled) > 1 else pooled[0][None]}
            inputs = {**features, "rois": some, "tile_shape": tile_shape}
            return self._sessions.run(self._head, inputs)

        parts = np.array_split(rois, max(1, -(-rois.shape[1] // self._rois_at_once())), axis=1)
        threads = min(self._sessions.threads(), len(parts))
        if threads > 1:
            with ThreadPoolExecutor(threads) as pool:
                refined = list(pool.map(refine, parts))
        else:
            refined = [refine(part) for part in parts]
        boxes, class_scores = (np.concatenate(own, 1) for own in zip(*refined, strict=True))
        return boxes, class_scores

    def _rois_at_once(self) -> int:
        config = self.card.detector
        points = (config.roi_size * (1 if self._pools else config.roi_samples)) ** 2
        samples = points * (config.roi_channels or config.channels)
        return min(max(1, _SAMPLES_AT_ONCE // samples), _ROIS_AT_ONCE)
