"""Runs a batch from tiles to refined boxes on one device, with no trip to the host in between."""

import threading
from abc import abstractmethod
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from skewbox.export.runtimes.base import (
    TileResult,
    TrunkOutputs,
    TwoStageRuntime,
    gpu_batch_size,
)
from skewbox.model.boxes import Floats, Ints, Pixels
from skewbox.model.card import ModelCard
from skewbox.model.config import Precision
from skewbox.model.detections import select_detections
from skewbox.model.errors import BackendError, DeviceLostError
from skewbox.model.network.selection import rank_proposals

# While one thread waits for the GPU, the others fill buffers and finish boxes.
_GPU_THREADS = 4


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
        selection = self.card.detector.selection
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
        selection, results = self.card.detector.selection, list[TileResult]()
        while len(results) < len(tiles):
            outputs = self._attempt(tiles[len(results) :][: self.batch_size])
            for boxes, class_scores, scores, crowded in zip(*outputs, strict=True):
                used = slice(np.count_nonzero(scores >= 0))
                found = select_detections(boxes[used], class_scores[used], scores[used], selection)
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
        """After a fatal error, every CUDA call fails until the process ends."""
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
