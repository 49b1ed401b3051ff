"""Times the peers, in their own environment, for benchmarks/peers.py. Writes JSON into FOLDER.

python run.py onnx|openvino|oriented-det FOLDER REPEATS
"""

import itertools
import json
import os
import statistics
import sys
import time
from functools import partial
from pathlib import Path

PEER, FOLDER, REPEATS = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])
CORES, SIDE, CLASSES = len(os.sched_getaffinity(0)), 1024, 15

# Each of these libraries reaches the network unless it is told not to before it is imported.
os.environ.update(
    YOLO_OFFLINE="true",
    YOLO_AUTOINSTALL="false",
    YOLO_CONFIG_DIR=str(FOLDER),
    ORT_DISABLE_TELEMETRY="1",
    HF_HUB_OFFLINE="1",
    NO_ALBUMENTATIONS_UPDATE="1",
    OMP_NUM_THREADS=str(CORES),
)
sys.modules["openvino_telemetry"] = None

import numpy as np  # noqa: E402
import torch  # noqa: E402
from PIL import Image  # noqa: E402


def seconds(work, repeats=1):
    """The median, after one run to warm up."""
    times = []
    for _ in range(1 + repeats):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return statistics.median(times[1:])


def tile():
    return torch.from_numpy(np.array(Image.open(FOLDER / "tile.tif"))).permute(2, 0, 1) / 255


def exported_yolo(name, **options):
    from ultralytics import YOLO
    from ultralytics.nn.tasks import OBBModel

    torch.manual_seed(0)
    network = OBBModel("yolo26n-obb.yaml", nc=CLASSES, verbose=False).train()
    # Without real statistics, random activations fade into subnormal numbers, which are slow.
    for layer in network.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1
    with torch.no_grad():
        network(tile()[None])
        # Only the class layers' low biases are left, so no tile has false boxes to merge.
        for branch in (*network.model[-1].cv3, *network.model[-1].one2one_cv3):
            branch[-1].weight *= 1e-6
    torch.save({"model": network, "train_args": {"task": "obb"}}, FOLDER / f"{name}.pt")
    return YOLO(FOLDER / f"{name}.pt").export(format=PEER, imgsz=SIDE, device="cpu", **options)


def sahi():
    """Tries each setting on one row of tiles, and times the fastest on the whole scene."""
    from sahi import AutoDetectionModel
    from sahi.predict import get_sliced_prediction
    from ultralytics import settings

    settings.update(sync=False)

    def search(image, model, batch, threads):
        torch.set_num_threads(threads)
        get_sliced_prediction(
            str(FOLDER / image),
            model,
            slice_height=SIDE,
            slice_width=SIDE,
            overlap_height_ratio=0.2,
            overlap_width_ratio=0.2,
            perform_standard_pred=False,
            batch_size=batch,
            verbose=0,
        )

    trials = []
    for head, batch in itertools.product(("NMS-free", "NMS"), (1, 5)):
        nms = False if head == "NMS-free" else None
        path = exported_yolo(f"{PEER}-{head}-{batch}", batch=batch, nms=nms)
        model = AutoDetectionModel.from_pretrained(
            "ultralytics", model_path=path, task="obb", image_size=SIDE, device="cpu"
        )
        for threads in sorted({1, CORES}):
            work = partial(search, model=model, batch=batch, threads=threads)
            chosen = f"{head} head, batch {batch}, {threads} torch threads"
            trials.append((seconds(partial(work, "row.tif"), min(REPEATS, 2)), chosen, path, work))
    _, chosen, path, work = min(trials, key=lambda trial: trial[0])
    taken = seconds(partial(work, "scene.tif"), REPEATS)
    return {"seconds": taken, "settings": chosen, "file": path}


def oriented_det():
    from oriented_det.models.oriented_rcnn import OrientedRCNN

    # As many proposals as MMRotate and we refine. Nothing scores, so it has no final NMS to do.
    model = OrientedRCNN(
        CLASSES,
        rpn_post_nms_top_n=2000,
        rpn_nms_threshold=0.8,
        inference_pre_nms_score_threshold=0.99,
    ).eval()
    torch.set_num_threads(CORES)
    image, trials = tile(), []
    for layout in (torch.contiguous_format, torch.channels_last):
        model.to(memory_format=layout)
        with torch.inference_mode():
            trials.append((seconds(lambda: model([image]), min(REPEATS, 2)), str(layout)))
    taken, layout = min(trials)
    return {"seconds": taken, "settings": f"{layout}, {CORES} threads"}


if __name__ == "__main__":
    result = oriented_det() if PEER == "oriented-det" else sahi()
    (FOLDER / f"{PEER}.json").write_text(json.dumps(result))
