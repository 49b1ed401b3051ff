"""Where the tiles of a scene lie, and which of them are read together."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from skewbox.model.boxes import Pixels

_TILES_A_BLOCK = 8
_SUBDIVISION_OVERLAP = 64


class Rectangle(NamedTuple):
    left: int
    top: int
    width: int
    height: int


@dataclass(frozen=True)
class Span:
    """A tile's extent along one axis."""

    start: int
    end: int
    # What the model is given, which is longer than the span only for a scene that needs padding.
    side: int
    # The part that no other tile sees with more around it. Infinite at the scene's own edge.
    core: tuple[float, float]


@dataclass(frozen=True)
class Tile:
    columns: Span
    rows: Span

    @property
    def area(self) -> Rectangle:
        columns, rows = self.columns, self.rows
        return Rectangle(
            columns.start, rows.start, columns.end - columns.start, rows.end - rows.start
        )

    def cut_from(self, pixels: Pixels, left: int = 0, top: int = 0) -> Pixels:
        """This tile out of `pixels`, whose corner is at (`left`, `top`), padded with black."""
        x, y, width, height = self.area
        tile = np.zeros((self.rows.side, self.columns.side, 3), np.uint8)
        tile[:height, :width] = pixels[y - top : y - top + height, x - left : x - left + width]
        return tile


@dataclass(frozen=True)
class Block:
    """Neighbouring tiles of one row, read as one window so that their overlap is decoded once."""

    tiles: list[Tile]

    @property
    def area(self) -> Rectangle:
        first = self.tiles[0].area
        return first._replace(width=self.tiles[-1].columns.end - first.left)


@dataclass(frozen=True)
class Grid:
    columns: list[Span]
    rows: list[Span]

    def __len__(self) -> int:
        return len(self.columns) * len(self.rows)

    def blocks(self) -> Iterator[Block]:
        for rows in self.rows:
            for first in range(0, len(self.columns), _TILES_A_BLOCK):
                yield Block(
                    [Tile(span, rows) for span in self.columns[first : first + _TILES_A_BLOCK]]
                )


def plan_grid(width: int, height: int, sides: Sequence[int], overlap: int) -> Grid:
    """Along each axis, takes the side that covers it with the fewest pixels."""

    def cheapest(extent: int) -> list[Span]:
        usable = [side for side in sorted(sides, reverse=True) if side > overlap or side >= extent]
        side = min(usable, key=lambda side: side * _tile_count(extent, side, overlap))
        return _spans(extent, side, overlap)

    return Grid(cheapest(width), cheapest(height))


def subdivide(width: int, height: int, sides: Sequence[int]) -> Grid:
    """Two tiles along each axis, where the model has a side that is shorter yet long enough."""

    def halves(extent: int) -> list[Span]:
        side = min((s for s in sides if 2 * s >= extent + _SUBDIVISION_OVERLAP), default=max(sides))
        return _spans(extent, side, _SUBDIVISION_OVERLAP)

    return Grid(halves(width), halves(height))


def _tile_count(extent: int, side: int, overlap: int) -> int:
    return 1 if extent <= side else math.ceil((extent - overlap) / (side - overlap))


def _spans(extent: int, side: int, overlap: int) -> list[Span]:
    """Evenly spread, so that the last tile ends at the edge instead of being padded."""
    count = _tile_count(extent, side, overlap)
    starts = [(extent - side) * i // max(count - 1, 1) for i in range(count)]
    seams = [
        -math.inf,
        *((first + side + second) / 2 for first, second in pairwise(starts)),
        math.inf,
    ]
    return [
        Span(start, min(start + side, extent), side, core)
        for start, core in zip(starts, pairwise(seams), strict=True)
    ]
