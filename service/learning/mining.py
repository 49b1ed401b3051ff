"""Hard negative mining: finds a starting model's false alarms, for training to aim crops at."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from skewbox.export.runtimes.onnx_cpu import OnnxCpuRuntime
from skewbox.model.data.labelled import FalseAlarms, too_short_to_label
from skewbox.model.overlap import iou_matrix
from skewbox.service.learning.datasets import Split
from skewbox.service.learning.evaluation import predict

_MIN_SCORE = 0.25
# A box that overlaps a label by more than this is on that object, however badly.
_MAX_IOU = 0.3


def mine_false_alarms(model: Path, splits: Sequence[Split]) -> tuple[FalseAlarms, ...]:
    return tuple(_mine(model, own) if own.options.mine_false_alarms else {} for own in splits)


def _mine(model: Path, split: Split) -> FalseAlarms:
    runtime, mined = OnnxCpuRuntime(model), {}
    labelled = np.array([split.labels_class(name) for name in runtime.card.classes])
    results = predict(runtime, split, lambda done, total: None)
    for place, (sample, result) in enumerate(zip(split, results, strict=True)):
        found, truth = result.detections, sample.labels.boxes
        boxes = found.boxes[(found.scores >= _MIN_SCORE) & labelled[found.labels]]
        is_false = iou_matrix(boxes, truth).max(axis=1, initial=0) < _MAX_IOU
        is_false &= ~too_short_to_label(boxes, truth, split.options.min_length_px)
        if is_false.any():
            mined[place] = boxes[is_false].round(1).tolist()
    return mined
