"""Precision-recall curves, one small chart for each class, as SVG."""

import math
from collections.abc import Mapping
from html import escape
from pathlib import Path

import numpy as np

from skewbox.model.files import replacing
from skewbox.model.scoring import Ranking

_SIDE, _MARGIN, _CELL = 200, 50, 270
_COLUMNS = 4
_COLOURS = {0.5: "#1f5fbf", 0.75: "#d9730d"}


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
