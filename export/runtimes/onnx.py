"""Our own network on ONNX Runtime, whose CUDA provider needs no torch, but CUDA 13 and cuDNN 9."""

import functools
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from skewbox.export.runtimes.base import TileResult, TrunkOutputs, TwoStageRuntime
from skewbox.model.config import Precision
from skewbox.model.errors import BackendError, DeviceLostError, ModelError
from skewbox.model.host import usable_cores
from skewbox.model.onnx_runtime import UNREADABLE, native, onnxruntime
from skewbox.model.ops.roi_align_numba import pool_rois
from skewbox.model.store.card import POOLED_HEAD_FILE, graph_files, model_file, read_card, remedy
from skewbox.model.structures.boxes import Floats, Ints, Pixels

_SESSIONS_KEPT = 12

# RoIs are refined a few at a time, so that what is sampled for them stays in the cache.
_SAMPLES_AT_ONCE, _ROIS_AT_ONCE = 6_300_000, 256

_PROVIDER = "CUDAExecutionProvider"
_OUT_OF_MEMORY = ("Failed to allocate memory", "out of memory", "ALLOC_FAILED")

# One arena for all sessions, or each tile shape would hold on to its own peak.
onnxruntime.create_and_register_allocator(
    onnxruntime.OrtMemoryInfo(
        "Cpu", onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, onnxruntime.OrtMemType.DEFAULT
    ),
    onnxruntime.OrtArenaCfg({}),
)


class Sessions:
    backend = "onnxruntime"
    providers: tuple[Any, ...] = ("CPUExecutionProvider",)
    most_threads = 8

    def __init__(self) -> None:
        self.streams = usable_cores()
        self._kept = functools.lru_cache(_SESSIONS_KEPT)(self.open)
        self._opening = threading.Lock()
        # Read once, so that a folder which is overwritten meanwhile cannot mix two models.
        self.read = functools.cache(Path.read_bytes)
        self._busy: set[int] = set()

    @contextmanager
    def stream(self) -> Iterator[None]:
        """Counts the calling thread as working on a tile."""
        self._busy.add(threading.get_ident())
        try:
            yield
        finally:
            self._busy.discard(threading.get_ident())

    def threads(self) -> int:
        """How many the caller's tile may use just now."""
        return min(self.streams, self.most_threads) if len(self._busy) <= 1 else 1

    def get(self, path: Path, threads: int = 1, **dimensions: int) -> Any:
        with self._opening:
            return self._kept(path, threads, **dimensions)

    def run(self, session: Any, inputs: Mapping[str, Any]) -> list[Any]:
        return session.run(None, inputs)

    def open(self, path: Path, threads: int = 1, **dimensions: int) -> Any:
        """Opens a session.

        Fixing the tile's sides lets anchors, FFT matrices and filters fold into constants.
        """
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = 3
        options.add_session_config_entry("session.use_env_allocators", "1")
        # A spinning thread would take a core from the next tile to arrive.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        for name, size in dimensions.items():
            options.add_free_dimension_override_by_name(name, size)
        return _session(path, self.read(path), options, self.providers)


def check_graph(path: Path) -> None:
    """Raises if it is damaged, in a fraction of the time that opening it to run would take."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.disable_prepacking", "1")
    _session(path, path.read_bytes(), options, Sessions.providers)


def _session(path: Path, graph: bytes, options: Any, providers: tuple[Any, ...]) -> Any:
    try:
        # No bytes at all would be taken for no model.
        return onnxruntime.InferenceSession(graph or b" ", options, providers=list(providers))
    except UNREADABLE as error:
        raise ModelError(f"{path} is damaged{remedy(path)}") from error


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
        config, (batch, height, width, _) = self.card.network, tiles.shape
        # Threads change how a sum over the whole tile rounds, but not how a convolution does.
        threads = self._sessions.threads() if config.dual_domain == config.eupea == "none" else 1
        trunk = self._sessions.get(self._trunk, threads, batch=batch, height=height, width=width)
        return TrunkOutputs(*self._sessions.run(trunk, {"tiles": tiles}))

    def run_head(self, pyramid: Floats, rois: Floats, tile_shape: Ints) -> tuple[Floats, Floats]:
        def refine(some: Floats) -> list[Any]:
            features = {"pyramid": pyramid}
            if self._pools:
                tiles = zip(pyramid, some, strict=True)
                pooled = [pool_rois(*own, tile_shape, self.card.network) for own in tiles]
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
        config = self.card.network
        points = (config.roi_size * (1 if self._pools else config.roi_samples)) ** 2
        samples = points * (config.roi_channels or config.channels)
        return min(max(1, _SAMPLES_AT_ONCE // samples), _ROIS_AT_ONCE)


class CudaSessions(Sessions):
    backend = "onnxruntime-cuda"
    providers = ((_PROVIDER, {"use_tf32": "0", "cudnn_conv_algo_search": "HEURISTIC"}),)
    most_threads = 1

    def __init__(self) -> None:
        super().__init__()
        self.streams = min(self.streams, 2)

    def run(self, session: Any, inputs: Mapping[str, Any]) -> list[Any]:
        try:
            return super().run(session, inputs)
        except (native.Fail, native.EPFail, native.RuntimeException) as error:
            if any(sign in str(error) for sign in _OUT_OF_MEMORY):
                raise BackendError("the GPU has too little free memory for one tile") from error
            raise DeviceLostError(f"the GPU failed: {str(error).splitlines()[0]}") from error

    def open(self, path: Path, threads: int = 1, **dimensions: int) -> Any:
        session = super().open(path, threads, **dimensions)
        # Left alone, it falls back to the CPU, at the start or after an error, and only logs that.
        if _PROVIDER not in session.get_providers():
            raise BackendError("its CUDA provider did not start; it needs CUDA 13 and cuDNN 9")
        session.disable_fallback()
        return session


class OnnxCudaRuntime(OnnxCpuRuntime):
    sessions_type = CudaSessions

    def _rois_at_once(self) -> int:
        """Each run of the head uploads the pyramid, so there is only one."""
        return self.card.network.selection.max_proposals
