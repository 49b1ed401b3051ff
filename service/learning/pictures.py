"""A sheet of validation images, with the labels in white and the model's boxes in colour."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from skewbox.model.boxes import corners
from skewbox.model.card import ModelCard
from skewbox.model.files import replacing
from skewbox.service.learning.datasets import Sample, Split
from skewbox.service.learning.evaluation import Found
from skewbox.service.scene.preview import COLOURS
from skewbox.service.scene.raster import Source
from skewbox.service.scene.scene import open_scene

_SIDE, _CAPTION, _COLUMNS, _COUNT = 512, 24, 3, 9
_COLOURS = [colour for colour in COLOURS if colour != "#ffffff"]


def draw_predictions(split: Split, found: Sequence[Found], card: ModelCard, path: Path) -> None:
    pairs = [(sample, own) for sample, own in zip(split, found, strict=True) if sample.labels.names]
    pairs = pairs[:: max(1, len(pairs) // _COUNT)][:_COUNT]
    columns, rows = min(_COLUMNS, len(pairs)), math.ceil(len(pairs) / _COLUMNS)
    sheet = Image.new("RGB", (columns * _SIDE, rows * (_SIDE + _CAPTION)))
    for index, pair in enumerate(pairs):
        row, column = divmod(index, _COLUMNS)
        sheet.paste(_panel(*pair, card), (column * _SIDE, row * (_SIDE + _CAPTION)))
    with replacing(path) as partial:
        sheet.save(partial, "JPEG", quality=90, subsampling=0)


def _panel(sample: Sample, found: Found, card: ModelCard) -> Image.Image:
    """A window round the object that is nearest to the middle of them all."""
    boxes, size = sample.labels.boxes, np.array(sample.frame.size)
    middle = boxes[np.linalg.norm(boxes[:, :2] - boxes[:, :2].mean(axis=0), axis=1).argmin()]
    extent = np.minimum(max(_SIDE, 3 * middle[2]), size).astype(int)
    origin = np.clip(middle[:2] - extent / 2, 0, size - extent).astype(int)
    scale = _SIDE / extent.max()
    width, height = np.maximum(np.round(extent * scale), 1).astype(int).tolist()
    with open_scene(Source(sample.path, str(sample.path))) as scene:
        pixels = scene.read(origin[0], origin[1], extent[0], extent[1], shape=(height, width))
    picture = Image.fromarray(pixels)
    draw = ImageDraw.Draw(picture)

    reported = found.detections.scores >= np.array(card.min_scores)[found.detections.labels]
    labels = found.detections.labels[reported]
    rings = (np.concatenate([found.outlines[reported], corners(boxes)]) - origin) * scale
    colours = [_COLOURS[label % len(_COLOURS)] for label in labels] + ["white"] * len(boxes)
    seen = np.flatnonzero(((rings > 0) & (rings < _SIDE)).all(axis=2).any(axis=1))
    for i in seen:
        draw.line(rings[i, [0, 1, 2, 3, 0]].ravel().tolist(), colours[i], 1 + int(i < len(labels)))

    panel = Image.new("RGB", (_SIDE, _SIDE + _CAPTION))
    panel.paste(picture, (0, _CAPTION))
    words = [(sample.path.name[-24:], "white")] + [
        (card.classes[label], _COLOURS[label % len(_COLOURS)])
        for label in np.unique(labels[seen[seen < len(labels)]])
    ]
    font, left = ImageFont.load_default(14), 4.0
    for word, colour in words:
        ImageDraw.Draw(panel).text((left, 4), word, colour, font)
        left += font.getlength(word) + 12
    return panel
