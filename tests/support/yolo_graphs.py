"""Small ONNX files with the inputs, outputs and metadata of Ultralytics' YOLO-OBB exports."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

NAMES = {0: "ship", 1: "plane"}


def yolo_file(
    path, rows, output="anchors", *, shape=(128, 128), batch=1, half=False, cap=8, **metadata
):
    """Gives `rows` of (cx, cy, w, h, angle, score, class), whatever it sees.

    The scores are multiplied by the red of the pixel at x 2, y 1, which shows what it was given.
    A `shape` of None makes it dynamic.
    """
    rows = np.reshape(rows, (-1, 7))
    if output == "anchors":
        values, is_score = np.zeros((7, 336)), np.zeros((7, 1))
        values[[0, 1, 2, 3, 6], : len(rows)] = rows[:, :5].T
        values[4 + rows[:, 6].astype(int), np.arange(len(rows))] = rows[:, 5]
        is_score[4:6] = 1
    else:
        values, is_score = np.zeros((cap, 7)), np.eye(7)[4]
        values[: len(rows)] = rows[:cap, [0, 1, 2, 3, 5, 6, 4]]
    dtype, kind = (np.float16, TensorProto.FLOAT16) if half else (np.float32, TensorProto.FLOAT)
    constants = {
        "scores": (values * is_score).astype(dtype),
        "others": (values * (1 - is_score)).astype(dtype),
        "starts": np.array([0, 1, 2]),
        "ends": np.array([1, 2, 3]),
        "axes": np.array([1, 2, 3]),
        "column": np.array([-1, 1, 1]),
    }
    nodes = [
        helper.make_node("Slice", ["images", "starts", "ends", "axes"], ["pixel"]),
        helper.make_node("Reshape", ["pixel", "column"], ["red"]),
        helper.make_node("Mul", ["red", "scores"], ["scaled"]),
        helper.make_node("Add", ["scaled", "others"], ["output0"]),
    ]
    sizes = [batch, 3, *shape] if shape else ["batch", 3, "height", "width"]
    graph = helper.make_graph(
        nodes,
        "main_graph",
        [helper.make_tensor_value_info("images", kind, sizes)],
        [helper.make_tensor_value_info("output0", kind, None)],
        [numpy_helper.from_array(value, name) for name, value in constants.items()],
    )
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 18)])
    usual = {
        "description": "Ultralytics YOLO11n-obb model trained on /home/someone/boats.yaml",
        "license": "AGPL-3.0 License",
        "task": "obb",
        "batch": batch,
        "imgsz": list(shape or (640, 640)),
        "names": NAMES,
        "args": {"batch": batch, "nms": output == "nms"},
        "end2end": output == "end-to-end",
    }
    stored = {key: str(value) for key, value in (usual | metadata).items() if value is not None}
    helper.set_model_props(model, stored)
    onnx.save(model, path)
    return path
