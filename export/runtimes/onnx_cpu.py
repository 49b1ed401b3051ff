"""ONNX Runtime on the CPU, with one stream for each core."""

import functools
import os
import threading
from pathlib import Path
from typing import Any

# ONNX Runtime reports telemetry unless this is set before it is imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime
from onnxruntime.capi import onnxruntime_pybind11_state as native

from skewbox.export.runtimes.base import TrunkOutputs, TwoStageRuntime
from skewbox.model.boxes import Floats, Ints, Pixels
from skewbox.model.card import graph_files, model_file, read_card
from skewbox.model.cores import usable_cores
from skewbox.model.errors import ModelError

_SHAPES_KEPT = 8
_DAMAGE = (native.InvalidArgument, native.InvalidGraph, native.InvalidProtobuf, native.Fail)

# One arena for all sessions, or each tile shape would hold on to its own peak.
onnxruntime.create_and_register_allocator(
    onnxruntime.OrtMemoryInfo(
        "Cpu", onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, onnxruntime.OrtMemType.DEFAULT
    ),
    onnxruntime.OrtArenaCfg({}),
)


class OnnxCpuRuntime(TwoStageRuntime):
    backend = "onnxruntime"
    providers: tuple[Any, ...] = ("CPUExecutionProvider",)

    def __init__(self, folder: Path) -> None:
        self.card = read_card(folder)
        self.streams = usable_cores()
        trunk, head = (model_file(folder, name) for name in graph_files())
        self._head = self._session(head)
        self._trunk_for = functools.lru_cache(_SHAPES_KEPT)(functools.partial(self._session, trunk))
        self._specialising = threading.Lock()

    def run_trunk(self, tiles: Pixels) -> TrunkOutputs:
        batch, height, width, _ = tiles.shape
        with self._specialising:
            trunk = self._trunk_for(batch=batch, height=height, width=width)
        return TrunkOutputs(*trunk.run(None, {"tiles": tiles}))

    def run_head(self, pyramid: Floats, rois: Floats, tile_shape: Ints) -> tuple[Floats, Floats]:
        inputs = {"pyramid": pyramid, "rois": rois, "tile_shape": tile_shape}
        boxes, class_scores = self._head.run(None, inputs)
        return boxes, class_scores

    def _session(self, path: Path, **dimensions: int) -> onnxruntime.InferenceSession:
        """Fixing the tile's sides lets anchors, FFT matrices and filters fold into constants."""
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = 3
        options.add_session_config_entry("session.use_env_allocators", "1")
        for name, size in dimensions.items():
            options.add_free_dimension_override_by_name(name, size)
        try:
            return onnxruntime.InferenceSession(path, options, providers=list(self.providers))
        except _DAMAGE as error:
            raise ModelError(f"{path} is damaged; run 'skewbox export {path.parent}'") from error
