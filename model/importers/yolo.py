"""YOLO-OBB models that Ultralytics has exported as ONNX."""

import ast
import logging
import re
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from skewbox.model.card import (
    ROOMY_OVERLAP,
    ROOMY_TILE_SIDES,
    YOLO_FILE,
    YoloCard,
    YoloGraph,
    write_card,
)
from skewbox.model.errors import ModelError
from skewbox.model.importers.shared import Choices
from skewbox.model.importers.yolo_shapes import UnknownLayoutError, free_shape
from skewbox.model.onnx_runtime import UNREADABLE, onnxruntime

_MIN_SCORE = 0.25
# A tile may be this many times as long as those that the model was exported for.
_MAX_GROWTH = 1.25
_LISTED_VALUES = 7
_PIXEL_TYPES: dict[str, Any] = {"tensor(float)": np.float32, "tensor(float16)": np.float16}

_log = logging.getLogger(__name__)


def import_yolo(source: Path, folder: Path, choices: Choices) -> None:
    path = shutil.copyfile(source, folder / YOLO_FILE)
    try:
        card = _describe(path, source, choices)
    except UNREADABLE as error:
        reason = " ".join(str(error).replace(str(path), source.name).split())[:200]
        raise ModelError(f"{source} is damaged or cannot run; export it again: {reason}") from None
    except (KeyError, ValueError, SyntaxError, TypeError):
        raise ModelError(
            f"{source} is not a YOLO-OBB model as Ultralytics exports it, with its metadata; "
            "make one with 'yolo export format=onnx'"
        ) from None
    if card.yolo.output == "nms":
        _log.warning(
            "Its own NMS drops boxes below the conf that it was exported with (0.25 by default), "
            "whatever min_score says. An export without nms=True has no such limit, and no cap."
        )
    write_card(card, folder)


def _open(graph: Path | bytes) -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])


def _describe(path: Path, source: Path, choices: Choices) -> YoloCard:
    session = _open(path)
    metadata = session.get_modelmeta().custom_metadata_map
    if metadata["task"] != "obb":
        raise ModelError(
            f"{source} is a YOLO {metadata['task']!r} model, which gives no oriented boxes; "
            "export one that was trained with task=obb"
        )
    names = ast.literal_eval(metadata["names"])
    classes = [str(names[index]) for index in range(len(names))]
    graph, shape = _probe(session, source, len(classes))
    # An export with its own NMS has the batch unrolled.
    if graph.shape and graph.output != "nms":
        graph = _freed(path, graph, shape)
    side = min(shape) if graph.shape else max(shape)
    # The description ends with the path of the data on its trainer's machine.
    data = re.search(r"trained on (?:.*[/\\])?(.+)", metadata.get("description", ""))
    return YoloCard(
        **choices.card_fields(source, len(classes), classes, metadata.get("license")),
        preset="yolo-obb",
        yolo=graph,
        tile_sides=_tile_sides(graph, side, int(metadata.get("stride", 32))),
        tile_overlap=min(ROOMY_OVERLAP, side // 5),
        min_score=_MIN_SCORE,
        training_data=f"{data[1] if data else 'not stated'}; imported from {source.name}",
    )


def _probe(session: Any, source: Path, class_count: int) -> tuple[YoloGraph, tuple[int, int]]:
    """Runs a blank tile, since a dynamic graph does not state its output's shape."""
    metadata, (images,) = session.get_modelmeta().custom_metadata_map, session.get_inputs()
    batch, channels, *shape = (size if isinstance(size, int) else None for size in images.shape)
    if channels not in (3, None) or metadata.get("channels", "3") != "3":
        raise ModelError(f"{source} does not take three bands; only RGB models can be imported")
    fixed: Any = None if None in shape else shape
    height, width = fixed or ast.literal_eval(metadata["imgsz"])
    blank = np.zeros((batch or 1, 3, height, width), _PIXEL_TYPES[images.type])
    ((first, *_),) = session.run(None, {images.name: blank})
    rows, columns = first.shape
    if columns == _LISTED_VALUES:
        has_nms = ast.literal_eval(metadata.get("args", "{}")).get("nms")
        output = "nms" if has_nms and metadata.get("end2end") != "True" else "end-to-end"
    elif rows == class_count + 5:
        output = "anchors"
    else:
        raise ValueError("an unknown layout")
    graph = {
        "output": output,
        "shape": fixed,
        "batch": batch or 1,
        "half_input": blank.dtype == np.float16,
        "max_detections": None if output == "anchors" else rows,
    }
    return YoloGraph.model_validate(graph), (height, width)


def _freed(path: Path, graph: YoloGraph, shape: tuple[int, int]) -> YoloGraph:
    """Rewrites the file to take any shape, unless its layout is unknown or then fails to run."""
    model = onnx.load_model(path)
    pixel_type = np.float16 if graph.half_input else np.float32
    blank = np.zeros((1, 3, shape[0], shape[1] + 32), pixel_type)
    try:
        free_shape(model, round(_MAX_GROWTH * max(shape)) + 32)
        freed = model.SerializeToString()
        _open(freed).run(None, {model.graph.input[0].name: blank})
    except (UnknownLayoutError, *UNREADABLE):
        return graph
    path.write_bytes(freed)
    return graph.model_copy(update={"shape": None, "batch": 1})


def _tile_sides(graph: YoloGraph, side: int, stride: int) -> tuple[int, ...]:
    if graph.shape:
        return (side,)
    # A graph that takes its best anchors fails on a tile with too few, one to each 8×8 pixels.
    needed = (graph.max_detections or 0) * (5 if graph.output == "nms" else 1)
    others = [s for s in ROOMY_TILE_SIDES if s <= _MAX_GROWTH * side and (s // 8) ** 2 >= needed]
    return tuple(sorted({side, *(s for s in others if s % stride == 0)}))
