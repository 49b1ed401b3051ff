"""The files that show an evaluation: precision-recall curves, predictions and DOTA's Task 1."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from html import escape
from pathlib import Path
from urllib.parse import quote

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from skewbox.model.engine.metrics import Ranking
from skewbox.model.errors import DataError
from skewbox.model.files import replacing
from skewbox.model.store.card import ModelCard
from skewbox.model.structures.boxes import corners
from skewbox.model.structures.detections import Detections
from skewbox.service.datasets.dataset import Sample, Split
from skewbox.service.io.sources import Source
from skewbox.service.raster.reader import open_scene
from skewbox.service.writers.dota import corner_words, task1_lines
from skewbox.service.writers.preview import COLOURS

_SIDE, _MARGIN, _CELL = 200, 50, 270
_COLUMNS = 4
_COLOURS = {0.5: "#1f5fbf", 0.75: "#d9730d"}

_PANEL_SIDE, _CAPTION, _PANEL_COLUMNS, _COUNT = 512, 24, 3, 9
_PANEL_COLOURS = [colour for colour in COLOURS if colour != "#ffffff"]


def draw_curves(rankings: Mapping[str, Ranking], path: Path) -> None:
    width = _CELL * min(_COLUMNS, len(rankings))
    height = _CELL * math.ceil(len(rankings) / _COLUMNS) + _MARGIN // 2
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" '
        f'height="{height}" font-family="sans-serif" font-size="11">',
        '<rect width="100%" height="100%" fill="white"/>',
    ]
    for index, (name, ranking) in enumerate(rankings.items()):
        left, top = _MARGIN + index % _COLUMNS * _CELL, _MARGIN + index // _COLUMNS * _CELL
        parts += [f'<g transform="translate({left} {top})">', *_chart(name, ranking), "</g>"]
    with replacing(path) as partial:
        partial.write_text("\n".join([*parts, "</svg>\n"]), encoding="utf-8")


def _chart(name: str, ranking: Ranking) -> list[str]:
    parts = [f'<text y="-21" font-size="13" font-weight="bold">{escape(name)}</text>']
    for share in (0, 0.25, 0.5, 0.75, 1):
        at = share * _SIDE
        parts.append(f'<path d="M{at} 0V{_SIDE}M0 {at}H{_SIDE}" stroke="#ddd"/>')
    for share, word in ((0, "0"), (0.5, "recall"), (1, "1")):
        parts.append(
            f'<text x="{share * _SIDE}" y="{_SIDE + 14}" text-anchor="middle">{word}</text>'
        )
    for share, word in ((0.5, "precision"), (1, "1")):
        place = f"translate(-6 {(1 - share) * _SIDE}) rotate(-90)"
        parts.append(f'<text transform="{place}" text-anchor="middle">{word}</text>')
    for column, (iou, colour) in enumerate(_COLOURS.items()):
        recall, precision = ranking.curve(iou)
        # Of each level stretch, only the end is needed.
        levels = np.round(_SIDE * (1 - precision), 1)
        ends = np.flatnonzero(np.diff(levels, append=np.inf))
        steps = "".join(f"V{levels[i]}H{_SIDE * recall[i]:.1f}" for i in ends)
        score = f"AP{100 * iou:.0f} {100 * ranking.average_precision(iou):.1f}"
        start = levels[0] if len(levels) else _SIDE
        parts += [
            f'<path d="M0 {start}{steps}V{_SIDE}" fill="none" stroke="{colour}" stroke-width="2"/>',
            f'<text x="{column * _SIDE / 2}" y="-6" fill="{colour}">{score}</text>',
        ]
    return parts


def draw_predictions(
    split: Split, found: Sequence[Detections], card: ModelCard, path: Path
) -> None:
    pairs = [(sample, own) for sample, own in zip(split, found, strict=True) if sample.labels.names]
    pairs = pairs[:: max(1, len(pairs) // _COUNT)][:_COUNT]
    columns, rows = min(_PANEL_COLUMNS, len(pairs)), math.ceil(len(pairs) / _PANEL_COLUMNS)
    sheet = Image.new("RGB", (columns * _PANEL_SIDE, rows * (_PANEL_SIDE + _CAPTION)))
    for index, pair in enumerate(pairs):
        row, column = divmod(index, _PANEL_COLUMNS)
        sheet.paste(_panel(*pair, card), (column * _PANEL_SIDE, row * (_PANEL_SIDE + _CAPTION)))
    with replacing(path) as partial:
        sheet.save(partial, "JPEG", quality=90, subsampling=0)


def _panel(sample: Sample, found: Detections, card: ModelCard) -> Image.Image:
    """A window round the object that is nearest to the middle of them all."""
    boxes, size = sample.labels.boxes, np.array(sample.raster.size)
    middle = boxes[np.linalg.norm(boxes[:, :2] - boxes[:, :2].mean(axis=0), axis=1).argmin()]
    extent = np.minimum(max(_PANEL_SIDE, 3 * middle[2]), size).astype(int)
    origin = np.clip(middle[:2] - extent / 2, 0, size - extent).astype(int)
    scale = _PANEL_SIDE / extent.max()
    width, height = np.maximum(np.round(extent * scale), 1).astype(int).tolist()
    with open_scene(Source(sample.path, str(sample.path))) as scene:
        pixels = scene.read(origin[0], origin[1], extent[0], extent[1], shape=(height, width))
    picture = Image.fromarray(pixels)
    draw = ImageDraw.Draw(picture)

    reported = found.scores >= np.array(card.min_scores)[found.labels]
    labels = found.labels[reported]
    rings = (np.concatenate([found.columns["outline"][reported], corners(boxes)]) - origin) * scale
    colours = [_PANEL_COLOURS[label % len(_PANEL_COLOURS)] for label in labels] + ["white"] * len(
        boxes
    )
    seen = np.flatnonzero(((rings > 0) & (rings < _PANEL_SIDE)).all(axis=2).any(axis=1))
    for i in seen:
        draw.line(rings[i, [0, 1, 2, 3, 0]].ravel().tolist(), colours[i], 1 + int(i < len(labels)))

    panel = Image.new("RGB", (_PANEL_SIDE, _PANEL_SIDE + _CAPTION))
    panel.paste(picture, (0, _CAPTION))
    words = [(sample.path.name[-24:], "white")] + [
        (card.classes[label], _PANEL_COLOURS[label % len(_PANEL_COLOURS)])
        for label in np.unique(labels[seen[seen < len(labels)]])
    ]
    font, left = ImageFont.load_default(14), 4.0
    for word, colour in words:
        ImageDraw.Draw(panel).text((left, 4), word, colour, font)
        left += font.getlength(word) + 12
    return panel


def check_names(split: Split) -> None:
    """A line names its image by the file's stem, in a field of its own."""
    for stem, count in Counter(sample.path.stem for sample in split).items():
        if count > 1 or len(stem.split()) != 1:
            raise DataError(
                f"--task1 needs image names that differ and have no space, unlike {stem!r}"
            )


def write_task1(
    split: Split, found: Sequence[Detections], classes: Sequence[str], folder: Path
) -> None:
    for label, name in enumerate(classes):
        path = folder / f"Task1_{quote('-'.join(name.split()), safe='')}.txt"
        with replacing(path) as partial, partial.open("wb") as file:
            for sample, own in zip(split, found, strict=True):
                chosen = own[own.labels == label]
                points = corner_words(chosen.columns["outline"])
                # The server ranks by score, so close ones must stay apart.
                file.write(task1_lines(sample.path.stem, chosen.scores, points, digits=6))
