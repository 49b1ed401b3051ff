"""PyTorch on a GPU, where each batch is one replay of a captured CUDA graph."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from skewbox.export.runtimes.pytorch import TorchRuntime
from skewbox.model.config import Precision

_GRAPHS_KEPT = 64


class _Captured(NamedTuple):
    graph: torch.cuda.CUDAGraph
    tiles: Tensor
    outputs: Sequence[Tensor]


class CudaGraphRuntime(TorchRuntime):
    backend = "cuda"

    def __init__(self, folder: Path, precision: Precision) -> None:
        super().__init__(folder, precision, "cuda")
        # By default, cuDNN rounds float32 to ten bits.
        torch.backends.cudnn.allow_tf32 = False
        # Graphs can share memory because they run in turn, and outputs are copied out at once.
        self._pool = torch.cuda.graph_pool_handle()
        self._graph_for = functools.lru_cache(_GRAPHS_KEPT)(self._capture)
        torch.cuda.synchronize()

    def infer(self, tiles: Tensor) -> Sequence[Tensor]:
        count = len(tiles)
        # Rounding up to a power of two keeps the graphs few. Spare places hold earlier tiles.
        captured = self._graph_for(1 << (count - 1).bit_length(), *tiles.shape[1:])
        captured.tiles[:count].copy_(tiles)
        captured.graph.replay()
        return [output[:count] for output in captured.outputs]

    def free_memory(self) -> None:
        torch.cuda.synchronize()
        self._graph_for.cache_clear()
        self._pool = torch.cuda.graph_pool_handle()
        super().free_memory()

    def _capture(self, *shape: int) -> _Captured:
        tiles = torch.zeros(shape, dtype=torch.uint8, device=self.device)
        # Triton's compiler and cuFFT's planner cannot run during a capture.
        super().infer(tiles)
        graph = torch.cuda.CUDAGraph()
        # Other threads go on allocating pinned buffers and waiting for their own batches.
        with torch.cuda.graph(graph, pool=self._pool, capture_error_mode="thread_local"):
            outputs = super().infer(tiles)
        return _Captured(graph, tiles, outputs)
