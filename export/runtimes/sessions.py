"""A model's ONNX Runtime sessions on the CPU, each made when it is first needed.

There is one stream of tiles for each core, and a lone tile borrows the idle cores.
"""

import functools
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from skewbox.model.card import remedy
from skewbox.model.cores import usable_cores
from skewbox.model.errors import ModelError
from skewbox.model.onnx_runtime import UNREADABLE, onnxruntime

_SESSIONS_KEPT = 12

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
        """Fixing the tile's sides lets anchors, FFT matrices and filters fold into constants."""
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
