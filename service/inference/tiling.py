"""Where the tiles of a scene lie, and which of them are read together."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, islice, pairwise
from typing import NamedTuple

import numpy as np
import shapely

from skewbox.model.structures.boxes import Pixels

# Each level is smaller than the one before by this factor.
REDUCTION = 4
_TILES_A_BLOCK = 6
_SUBDIVISION_OVERLAP = 64


class Rectangle(NamedTuple):
    left: int
    top: int
    width: int
    height: int

    @property
    def outline(self) -> shapely.Polygon:
        return shapely.box(self.left, self.top, self.left + self.width, self.top + self.height)

    def moved(self, across: int, down: int) -> "Rectangle":
        return self._replace(left=self.left + across, top=self.top + down)

    def intersection(self, other: "Rectangle") -> "Rectangle":
        left, top = max(self.left, other.left), max(self.top, other.top)
        right = min(self.left + self.width, other.left + other.width)
        bottom = min(self.top + self.height, other.top + other.height)
        return Rectangle(left, top, max(right - left, 0), max(bottom - top, 0))

    def reduced(self) -> "Rectangle":
        """The pixels of the next level that lie wholly within this."""
        left, top = -(-self.left // REDUCTION), -(-self.top // REDUCTION)
        right, bottom = (self.left + self.width) // REDUCTION, (self.top + self.height) // REDUCTION
        return Rectangle(left, top, right - left, bottom - top)

    def slices_in(self, outer: "Rectangle") -> tuple[slice, slice]:
        """The rows and columns of this, in an array that holds `outer`."""
        left, top = self.left - outer.left, self.top - outer.top
        return slice(top, top + self.height), slice(left, left + self.width)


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
        """Cuts this tile out of `pixels`, whose corner is at (`left`, `top`), padded with black."""
        x, y, width, height = self.area
        shown = pixels[y - top : y - top + height, x - left : x - left + width]
        if (height, width) == (self.rows.side, self.columns.side):
            return np.ascontiguousarray(shown)
        tile = np.zeros((self.rows.side, self.columns.side, 3), np.uint8)
        tile[:height, :width] = shown
        return tile


@dataclass(frozen=True)
class Block:
    """Neighbouring tiles of one row, read as one window so that their overlap is decoded once."""

    tiles: list[Tile]
    # Each level above the first is the one below, reduced.
    level: int = 0
    # Above the first level, the blocks that this one's pixels are made from.
    parts: tuple[int, ...] = ()

    @property
    def area(self) -> Rectangle:
        first = self.tiles[0].area
        return first._replace(width=self.tiles[-1].columns.end - first.left)


def plan_blocks(
    width: int,
    height: int,
    sides: Sequence[int],
    overlap: int,
    *,
    levels: int = 1,
    near: shapely.Geometry | None = None,
    margin: float = 0,
) -> list[Block]:
    """Lays blocks row after row, with each coarse one right after the last of its parts.

    Tiles that are further than `margin` from `near` are left out.
    """
    if not width * height * levels:
        return []

    def is_near(tile: Tile) -> bool:
        return near is None or bool(shapely.dwithin(near, tile.area.outline, margin))

    runs = _runs(width, height, sides, overlap, is_near)
    # A block's key is its place in the order, and its parts are keys until the end.
    finer: dict[tuple[int, ...], Block] = {(i,): Block(tiles) for i, tiles in enumerate(runs)}
    keyed: list[tuple[tuple[int, ...], Block, list[tuple[int, ...]]]]
    keyed = [(key, block, []) for key, block in finer.items()]
    for level in range(1, levels):
        keys, blocks = list(finer), {}
        index = shapely.STRtree([block.area.reduced().outline for block in finer.values()])
        width, height = width // REDUCTION, height // REDUCTION
        for i, tiles in enumerate(_runs(width, height, sides, overlap, lambda _: True)):
            block = Block(tiles, level)
            if parts := sorted(keys[j] for j in index.query(block.area.outline)):
                blocks[*parts[-1], i] = block
                keyed.append(((*parts[-1], i), block, parts))
        finer = blocks
    keyed.sort(key=lambda entry: entry[0])
    places = {key: place for place, (key, _, _) in enumerate(keyed)}
    return [
        replace(block, parts=tuple(map(places.__getitem__, parts))) for _, block, parts in keyed
    ]


def _runs(
    width: int, height: int, sides: Sequence[int], overlap: int, is_wanted: Callable[[Tile], bool]
) -> Iterator[list[Tile]]:
    columns = plan_spans(width, sides, overlap)
    for rows in plan_spans(height, sides, overlap):
        for wanted, neighbours in groupby((Tile(span, rows) for span in columns), is_wanted):
            while wanted and (run := list(islice(neighbours, _TILES_A_BLOCK))):
                yield run


def plan_spans(extent: int, sides: Sequence[int], overlap: int) -> list[Span]:
    """Takes the side that covers an axis with the fewest pixels."""
    usable = [side for side in sorted(sides, reverse=True) if side > overlap or side >= extent]
    side = min(usable, key=lambda side: side * _tile_count(extent, side, overlap))
    return _spans(extent, side, overlap)


def subdivide(width: int, height: int, sides: Sequence[int]) -> list[Tile]:
    """Cuts a tile in two along each axis. Where the model has no shorter side, they are padded."""

    def halves(extent: int) -> list[Span]:
        half = -(-(extent + _SUBDIVISION_OVERLAP) // 2)
        side = min((side for side in sides if side >= half), default=max(sides))
        spans = _spans(extent, side if side < extent else min(half, side), _SUBDIVISION_OVERLAP)
        return [replace(span, side=side) for span in spans]

    return [Tile(columns, rows) for rows in halves(height) for columns in halves(width)]


def _tile_count(extent: int, side: int, overlap: int) -> int:
    return 1 if extent <= side else math.ceil((extent - overlap) / (side - overlap))


def _spans(extent: int, side: int, overlap: int) -> list[Span]:
    """Spreads tiles evenly, so that the last ends at the edge instead of being padded."""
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
