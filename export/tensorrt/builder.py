"""Builds a model's two TensorRT engines. A failed build can abort the process."""

import tempfile
from pathlib import Path

import tensorrt as trt

from skewbox.export.names import ENGINE_FILES, gpu_batch_size
from skewbox.export.onnx.export import export_onnx
from skewbox.export.tensorrt import LOGGER
from skewbox.model.config import BACKBONE_STRIDES, Precision
from skewbox.model.errors import BackendError
from skewbox.model.files import replacing
from skewbox.model.store.card import ModelCard, graph_files, read_card
from skewbox.model.store.weights import load_detector

# The least and the greatest shape of each input. Kernels are tuned for the greatest.
Shapes = dict[str, tuple[tuple[int, ...], tuple[int, ...]]]


def build_engines(folder: Path, precision: Precision, engines: Path, timing_cache: Path) -> None:
    """The engines use the plugins if those are registered, and the stock bodies if not."""
    with tempfile.TemporaryDirectory(dir=engines) as scratch:
        export_onnx(load_detector(folder), Path(scratch), precision)
        parts = zip(
            graph_files(precision), _input_shapes(read_card(folder)), ENGINE_FILES, strict=True
        )
        for graph, shapes, name in parts:
            plan = _build(Path(scratch, graph), shapes, timing_cache)
            with replacing(engines / name) as path:
                path.write_bytes(plan)


def _input_shapes(card: ModelCard) -> tuple[Shapes, Shapes]:
    config, batch = card.network, gpu_batch_size(card)
    least, most = min(card.tile_sides), max(card.tile_sides)

    def table(side: int) -> tuple[int, int]:
        positions = sum((side // stride) ** 2 for stride in BACKBONE_STRIDES)
        return positions, config.roi_channels or config.channels

    trunk: Shapes = {"tiles": ((1, least, least, 3), (batch, most, most, 3))}
    head: Shapes = {
        "pyramid": ((1, *table(least)), (batch, *table(most))),
        "rois": ((1, 1, 5), (batch, config.selection.max_proposals, 5)),
    }
    return trunk, head


def _build(graph: Path, shapes: Shapes, timing_cache: Path) -> bytes:
    builder = trt.Builder(LOGGER)
    # TensorRT 11 is always strongly typed: each tensor has the type that the graph gives it.
    network = builder.create_network()
    parser = trt.OnnxParser(network, LOGGER)
    if not parser.parse_from_file(str(graph)):
        reasons = "; ".join(parser.get_error(i).desc() for i in range(parser.num_errors))
        raise BackendError(f"TensorRT could not parse {graph.name}: {reasons}")

    config = builder.create_builder_config()
    # TF32 would round box geometry and the FFT to ten bits.
    config.clear_flag(trt.BuilderFlag.TF32)
    # Plugins take working memory from torch, which reuses it in the order of one stream.
    config.max_aux_streams = 0
    profile = builder.create_optimization_profile()
    for name, (least, most) in shapes.items():
        profile.set_shape(name, least, most, most)
    config.add_optimization_profile(profile)
    timings = config.create_timing_cache(
        timing_cache.read_bytes() if timing_cache.exists() else b""
    )
    if timings is None or not config.set_timing_cache(timings, ignore_mismatch=False):
        timings = config.create_timing_cache(b"")
        config.set_timing_cache(timings, ignore_mismatch=False)

    plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise BackendError(f"TensorRT could not build {graph.name}; the log has its reason")
    with replacing(timing_cache) as path:
        path.write_bytes(config.get_timing_cache().serialize())
    return bytes(plan)
