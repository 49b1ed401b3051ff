"""Fits a model's int8 trunk to a sample of labelled images."""

import random
import tempfile
from pathlib import Path

from skewbox.export.int8.trunk import export_int8
from skewbox.model.card import read_card
from skewbox.model.data.crops import Augmentation, CropSampler
from skewbox.service.learning.datasets import Split
from skewbox.service.learning.images import PixelStore, served_size, training_images

_TILES, _SIDE = 64, 512
# Mostly on objects, where the network's values are largest.
_CROPS = Augmentation(focus_rate=0.75, colour_rate=0.5, grey_rate=0.1)


def calibrate(folder: Path, split: Split) -> None:
    card = read_card(folder)
    samples = random.Random(0).sample(list(split), min(_TILES, len(split.samples)))
    with tempfile.TemporaryDirectory() as scratch:
        store = PixelStore(Path(scratch))
        images = [
            image
            for sample in samples
            for image in training_images(sample, served_size(sample, card), card.classes, store)
        ]
        crops = CropSampler(images, size=_SIDE, augmentation=_CROPS, seed=0)
        export_int8(folder, (crops[index].pixels for index in range(_TILES)))
