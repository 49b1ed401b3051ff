"""ONNX Runtime on the CPU, with one stream for each core. A lone tile borrows the idle cores."""

import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from skewbox.export.runtimes.base import TileResult, TrunkOutputs, TwoStageRuntime
from skewbox.export.runtimes.sessions import Sessions, check_graph
from skewbox.model.boxes import Floats, Ints, Pixels
from skewbox.model.card import POOLED_HEAD_FILE, graph_files, model_file, read_card
from skewbox.model.config import Precision
from skewbox.model.onnx_runtime import onnxruntime
from skewbox.model.pooling import pool_rois

# RoIs are refined a few at a time, so that what is sampled for them stays in the cache.
_SAMPLES_AT_ONCE, _ROIS_AT_ONCE = 6_300_000, 500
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
        self._pools = self.backend == "onnxruntime" and (folder / POOLED_HEAD_FILE).is_file()
        head = folder / POOLED_HEAD_FILE if self._pools else head
        # Other machines and backends run these, so a folder without them is not whole.
        for path in {model_file(folder, name) for name in graph_files()} - {self._trunk, head}:
            check_graph(path)
        self._head: onnxruntime.InferenceSession = self._sessions.open(head)
        points = (config.roi_size * (1 if self._pools else config.roi_samples)) ** 2
        samples = points * (config.roi_channels or config.channels)
        self._rois_at_once = min(max(1, _SAMPLES_AT_ONCE // samples), _ROIS_AT_ONCE)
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
            features = {"pyramid": pyramid}
            if self._pools:
                tiles = zip(pyramid, some, strict=True)
                pooled = [pool_rois(*own, tile_shape, self.card.detector) for own in tiles]
                features = {"pooled": np.stack(pooled) if len(pooled) > 1 else pooled[0][None]}
            inputs = {**features, "rois": some, "tile_shape": tile_shape}
            return self._sessions.run(self._head, inputs)

        parts = np.array_split(rois, max(1, -(-rois.shape[1] // self._rois_at_once)), axis=1)
        threads = min(self._threads(), len(parts))
        if threads > 1:
            with ThreadPoolExecutor(threads) as pool:
                refined = list(pool.map(refine, parts))
        else:
            refined = [refine(part) for part in parts]
        boxes, class_scores = (np.concatenate(own, 1) for own in zip(*refined, strict=True))
        return boxes, class_scores

    def _threads(self) -> int:
        return self._lone_threads if len(self._busy) <= 1 else 1
