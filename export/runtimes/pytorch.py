"""Runtimes on torch's tensors: eager, which in float32 is the graphs' reference, and CUDA graphs.

A batch goes from tiles to refined boxes on one device, with no trip to the host in between.
"""

import functools
import threading
from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from skewbox.export.names import gpu_batch_size
from skewbox.export.runtimes.base import TileResult, TrunkOutputs, TwoStageRuntime
from skewbox.model.config import Precision
from skewbox.model.errors import BackendError, DeviceLostError
from skewbox.model.modeling.detector import Head, Trunk, for_inference
from skewbox.model.modeling.rpn import rank_proposals
from skewbox.model.store.card import ModelCard, read_card
from skewbox.model.store.weights import load_detector
from skewbox.model.structures.boxes import Floats, Ints, Pixels
from skewbox.model.structures.detections import select_detections

# While one thread waits for the GPU, the others fill buffers and finish boxes.
_GPU_THREADS = 4

_GRAPHS_KEPT = 64


class DeviceRuntime(TwoStageRuntime):
    def __init__(self, card: ModelCard, precision: Precision, device: torch.device) -> None:
        self.card, self.precision, self.device = card, precision, device
        self._enqueueing = threading.Lock()
        if device.type == "cuda":
            self.streams, self.batch_size = _GPU_THREADS, gpu_batch_size(card)
            self._uploading, self._computing = torch.cuda.Stream(), torch.cuda.Stream()

    @abstractmethod
    def trunk(self, tiles: Tensor) -> Sequence[Tensor]:
        """The fields of `TrunkOutputs`."""

    @abstractmethod
    def head(self, pyramid: Tensor, rois: Tensor, tile_shape: Tensor) -> Sequence[Tensor]: ...

    def infer(self, tiles: Tensor) -> Sequence[Tensor]:
        """Boxes, class scores, proposal scores (−1 for an unused place), and crowded flags."""
        selection = self.card.network.selection
        cap = selection.max_proposals
        pyramid, proposals, scores = self.trunk(tiles)
        rois, ranked = rank_proposals(proposals, scores, selection)
        best_cut = torch.cat([scores[:, :, -1], ranked[:, cap : cap + 1]], dim=1).amax(1)
        # Filled on the device, since a CUDA graph cannot capture a copy from the host.
        sides = [tiles.new_full((), side, dtype=torch.int64) for side in tiles.shape[1:3]]
        boxes, class_scores = self.head(pyramid, rois[:, :cap].contiguous(), torch.stack(sides))
        return boxes, class_scores, ranked[:, :cap], best_cut > selection.crowded_score

    def free_memory(self) -> None:
        torch.cuda.empty_cache()

    def detect(self, tiles: Pixels) -> list[TileResult]:
        selection, results = self.card.network.selection, list[TileResult]()
        added = self.card.network.added_heads
        while len(results) < len(tiles):
            outputs = self._attempt(tiles[len(results) :][: self.batch_size])
            for boxes, class_scores, scores, crowded in zip(*outputs, strict=True):
                used = slice(np.count_nonzero(scores >= 0))
                found = select_detections(
                    boxes[used], class_scores[used], scores[used], selection, added
                )
                results.append(TileResult(found, bool(crowded)))
        return results

    def _attempt(self, tiles: Pixels) -> list[np.ndarray]:
        """The outputs of `infer`; or none, after making the batch smaller, if it did not fit."""
        try:
            return self._round_trip(tiles)
        except torch.OutOfMemoryError:
            pass
        except (RuntimeError, BackendError):
            self._check_device()
            raise
        # Out here, the traceback no longer holds the failed batch's tensors.
        with self._enqueueing:
            self.free_memory()
            if len(tiles) == 1:
                raise BackendError("the GPU has too little free memory for one tile")
            self.batch_size = min(self.batch_size, 1 << ((len(tiles) - 1).bit_length() - 1))
        return []

    def _check_device(self) -> None:
        """Raises if the GPU has failed.

        After a fatal error, every CUDA call fails until the process ends.
        """
        try:
            with self._enqueueing:
                torch.get_device_module(self.device).synchronize()
        except RuntimeError as error:
            raise DeviceLostError(f"the GPU failed: {str(error).splitlines()[0]}") from error

    @torch.inference_mode()
    def _round_trip(self, tiles: Pixels) -> list[np.ndarray]:
        if self.device.type != "cuda":
            return [output.numpy() for output in self.infer(torch.from_numpy(tiles))]
        # torch keeps and reuses pinned buffers, for these tiles and for each output.
        pinned = torch.empty(tiles.shape, dtype=torch.uint8, pin_memory=True)
        np.copyto(pinned.numpy(), tiles)
        finished = torch.cuda.Event(blocking=True)
        with self._enqueueing:
            with torch.cuda.stream(self._uploading):
                uploaded = pinned.to(self.device, non_blocking=True)
            self._computing.wait_stream(self._uploading)
            uploaded.record_stream(self._computing)
            with torch.cuda.stream(self._computing):
                outputs = [
                    t.contiguous().to("cpu", non_blocking=True) for t in self.infer(uploaded)
                ]
                finished.record()
        finished.synchronize()
        return [output.numpy() for output in outputs]

    @torch.inference_mode()
    def run_trunk(self, tiles: Pixels) -> TrunkOutputs:
        outputs = self.trunk(torch.from_numpy(tiles).to(self.device))
        return TrunkOutputs(*(output.cpu().numpy() for output in outputs))

    @torch.inference_mode()
    def run_head(self, pyramid: Floats, rois: Floats, tile_shape: Ints) -> tuple[Floats, Floats]:
        inputs = (
            torch.from_numpy(values).to(self.device) for values in (pyramid, rois, tile_shape)
        )
        boxes, class_scores = self.head(*inputs)
        return boxes.cpu().numpy(), class_scores.cpu().numpy()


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
