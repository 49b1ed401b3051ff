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
    return _saved(graph, path, output, shape, batch, metadata)


def traced_file(path, shape, batch=1, uneven=False):
    """A tiny network that has its input's shape written in, as a real export has.

    Each level's boxes follow its cells' colours, and the coarsest level is flattened and restored
    as attention does.
    """
    weights = np.random.default_rng(0).uniform(0, 0.3, (7, 3, 1, 1))
    constants, nodes, cells = {"weights": weights.astype(np.float32)}, [], []

    def reshape(source, target, sizes):
        constants[f"{target}.shape"] = np.array([batch, *sizes])
        nodes.append(helper.make_node("Reshape", [source, f"{target}.shape"], [target]))

    for stride in (8, 16, 32):
        window = {"kernel_shape": [stride] * 2, "strides": [stride] * 2}
        nodes.append(helper.make_node("MaxPool", ["images"], [f"map{stride}"], **window))
        source, (height, width) = f"map{stride}", np.array(shape) // stride
        if stride == 32:
            reshape(source, "heads", [1, 3, height * width])
            nodes.append(helper.make_node("Softmax", ["heads"], ["attended"]))
            reshape("attended", source := "restored", [3, height, width])
        nodes.append(helper.make_node("Conv", [source, "weights"], [f"raw{stride}"]))
        reshape(f"raw{stride}", f"row{stride}", [7, -1])
        cells += [(x + 0.5, y + 0.5, stride) for y in range(height) for x in range(width)]
    x, y, strides = np.array(cells, np.float32).T
    constants["anchors"] = np.stack([x ** (1 + uneven), y, *[0 * x] * 5])[None]
    constants["strides"] = np.stack([*[strides] * 4, *[0 * x + 1] * 3])
    nodes += [
        helper.make_node("Concat", ["row8", "row16", "row32"], ["rows"], axis=2),
        helper.make_node("Add", ["rows", "anchors"], ["placed"]),
        helper.make_node("Mul", ["placed", "strides"], ["output0"]),
    ]
    graph = helper.make_graph(
        nodes,
        "main_graph",
        [helper.make_tensor_value_info("images", TensorProto.FLOAT, [batch, 3, *shape])],
        [helper.make_tensor_value_info("output0", TensorProto.FLOAT, [batch, 7, len(x)])],
        [numpy_helper.from_array(value, name) for name, value in constants.items()],
    )
    return _saved(graph, path, "anchors", shape, batch, {})


def _saved(graph, path, output, shape, batch, metadata):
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
