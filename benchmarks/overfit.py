"""Shows that a paper preset can learn: it memorises four real crops, from ImageNet weights.

    python benchmarks/overfit.py DATA --preset ad3i-r50

The network is the preset's own. To suit one CPU core, the crops are small and never augmented, a
step takes one crop and fewer RoIs, and the warm-up is short. The result is exported, and scored
through PyTorch and through ONNX Runtime.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import shapely
import torch

from skewbox.export.onnx.export import export_onnx
from skewbox.export.runtimes.onnx import OnnxCpuRuntime
from skewbox.export.runtimes.pytorch import TorchRuntime
from skewbox.model.config import PRESETS
from skewbox.model.data.augmentation import Crop, Pane
from skewbox.model.data.options import DatasetOptions
from skewbox.model.engine.metrics import rank_by_class
from skewbox.model.engine.recipe import RECIPES
from skewbox.model.engine.trainer import Trainer
from skewbox.model.modeling.detector import OrientedRcnn
from skewbox.model.store.card import ModelCard, write_card
from skewbox.model.store.weights import save_weights
from skewbox.service.datasets.dataset import Dataset
from skewbox.service.io.sources import Source
from skewbox.service.raster.reader import open_scene

CLASSES = ("plane", "ship", "large-vehicle", "tennis-court")
SIDE = 192


class FixedCrops:
    seed = 0

    def __init__(self, crops):
        self.crops = crops

    def __getitem__(self, index):
        return self.crops[index % len(self.crops)]


def choose_crops(data):
    """For each class, the first image whose corner holds three to eight sizeable objects."""
    dataset, crops = Dataset(data, DatasetOptions()), {}
    for path, read in dataset.layout.splits[dataset.find_split(None, ("train", ""))].items():
        objects = read((0, 0)).within(shapely.box(0, 0, SIDE, SIDE)).objects(CLASSES)
        clear = objects[~objects.difficult]
        if 3 <= len(clear) <= 8 and clear.boxes[:, 2].min() >= 32 and clear.labels[0] not in crops:
            with open_scene(Source(path, path.name)) as scene:
                pane = Pane(path.name, (0, 0, SIDE, SIDE), (), 0)
                crops[clear.labels[0]] = Crop(scene.read(0, 0, SIDE, SIDE), objects, [pane])
        if len(crops) == len(CLASSES):
            return list(crops.values())
    raise SystemExit(f"{data} needs images of each of {', '.join(CLASSES)}")


def report(runtime, crops):
    pairs = [(runtime.detect(crop.pixels[None])[0].detections, crop.objects) for crop in crops]
    rankings = rank_by_class(pairs).values()
    ap50 = 100 * np.mean([ranking.average_precision() for ranking in rankings])
    strict = 100 * np.mean([ranking.precision_over_ious() for ranking in rankings])
    print(f"{runtime.backend}: mAP50 {ap50:.1f}, mAP50:95 {strict:.1f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="a DOTA folder")
    parser.add_argument("--preset", choices=PRESETS, default="ad3i-r50")
    parser.add_argument("--steps", type=int, default=320)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)

    crops = choose_crops(arguments.data)
    count = sum(int((~crop.objects.difficult).sum()) for crop in crops)
    print(f"{count} objects in {', '.join(crop.panes[0].source for crop in crops)}", flush=True)
    config = PRESETS[arguments.preset].model_copy(update={"training_size": SIDE})
    recipe = RECIPES[arguments.preset]
    rois = recipe.rois.model_copy(update={"count": 64})
    brief = {"batch_size": 1, "warmup_steps": 20, "proposals_per_level": 300, "rois": rois}
    trainer = Trainer(
        detector=OrientedRcnn(config=config, class_count=len(CLASSES), pretrained=True),
        crops=FixedCrops(crops),
        recipe=recipe.model_copy(update=brief),
        steps=arguments.steps,
    )
    card = ModelCard(
        name="overfit",
        preset=arguments.preset,
        classes=CLASSES,
        detector=config,
        training_data="four crops",
        licence="not stated",
    )
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_card(card, folder)
        while trainer.step < trainer.steps:
            steps = range(trainer.step, min(trainer.step + 80, trainer.steps))
            loss = np.mean([trainer.advance() for _ in steps][-len(crops) :])
            print(f"step {trainer.step}: loss {loss:.3f}, {time.process_time():.0f} CPU-seconds")
            save_weights(trainer.averaged, folder)
            report(TorchRuntime(folder), crops)
        export_onnx(trainer.averaged, folder)
        report(OnnxCpuRuntime(folder), crops)


if __name__ == "__main__":
    main()
