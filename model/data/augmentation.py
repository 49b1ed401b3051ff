"""Augmented training crops. Each is a pure function of the seed and its index."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import cv2
import numpy as np

from skewbox.model.config import Record
from skewbox.model.data.samples import LabelledImage, Objects, TrainingSet, too_short_to_label
from skewbox.model.structures.boxes import Flags, Floats, Pixels, canonical
from skewbox.model.structures.iou import paired_intersections

_LUMA = np.array([0.299, 0.587, 0.114])
_LEVELS = np.arange(256) / 255

# An object with less of itself in view, or shorter than this, counts as difficult.
MIN_VISIBLE_SHARE = 0.7
MIN_LENGTH = 7.0
# Under cloud of these opacities an object is difficult, and then gone.
_VEILED, _HIDDEN = 0.4, 0.9
# The share of the panes not aimed at an object that show a false alarm, where a set has any.
_FALSE_ALARM_RATE = 0.6


class PhotometricRates(Record):
    """The probability of each change that imitates another sensor or another day."""

    colour_rate: float = 0.0
    grey_rate: float = 0.0
    # The rate of turning every hue, as false colour does. Else any blue rectangle is a pool.
    hue_rate: float = 0.0
    blur_rate: float = 0.0
    # The rate of another tone curve, as other stretches and haze give.
    tone_rate: float = 0.0
    noise_rate: float = 0.0
    cloud_rate: float = 0.0


def recolour(rng: np.random.Generator, pixels: Pixels, rates: PhotometricRates) -> Pixels:
    saturation, gains, offset, grey = 1.0, np.ones(3), 0.0, _LUMA
    if rng.random() < rates.colour_rate:
        saturation = rng.uniform(0.6, 1.4)
        contrast = math.exp(rng.uniform(-0.4, 0.35))
        gains = contrast * np.exp(rng.normal(0, 0.04, 3))
        offset = (1 - contrast) * 90 + rng.uniform(-25, 25)
    if rng.random() < rates.grey_rate:
        # A single band may be any mix of the three.
        saturation, gains, grey = 0.0, np.full(3, gains.mean()), rng.dirichlet(4 * _LUMA)
    mix = gains[:, None] * (saturation * np.eye(3) + (1 - saturation) * grey)
    if rng.random() < rates.hue_rate:
        mix = mix @ cv2.Rodrigues(np.full(3, rng.uniform(-math.pi, math.pi) / math.sqrt(3)))[0]
    result = cv2.transform(pixels, np.column_stack([mix, np.full(3, offset)]))
    if rng.random() < rates.blur_rate:
        result = cv2.GaussianBlur(result, (7, 7), rng.uniform(0.4, 1.4))
    if rng.random() < rates.tone_rate:
        haze = rng.uniform(-0.2, 0.35)
        curve = _LEVELS ** math.exp(rng.uniform(-0.45, 0.55)) * (1 - haze) + 0.75 * haze
        result = cv2.LUT(result, np.round(255 * curve.clip(0, 1)).astype(np.uint8))
    if rng.random() < rates.noise_rate:
        grain = rng.uniform(2, 7) * rng.standard_normal((*result.shape[:2], 1), np.float32)
        result = (result + grain + 0.5).clip(0, 255)
    return np.asarray(result, np.uint8)


def add_clouds(rng: np.random.Generator, pixels: Pixels) -> tuple[Pixels, Floats]:
    """The picture under fractal clouds, and their opacity at each pixel."""
    height, width, _ = pixels.shape
    coarsest = int(rng.integers(1, 4))
    density = np.zeros((height, width), np.float32)
    for octave in range(coarsest, 7):
        cells = rng.standard_normal((2**octave + 1,) * 2, np.float32) * 0.55 ** (octave - coarsest)
        density += cv2.resize(cells, (width, height), interpolation=cv2.INTER_CUBIC)
    opacity = ((density - rng.uniform(-1.0, 1.8)) * rng.uniform(0.8, 3)).clip(0, 1)
    cloud = (rng.uniform(190, 245) + 12 * density).clip(0, 255)
    shown = pixels * (1 - opacity[..., None]) + (cloud * opacity)[..., None]
    return shown.astype(np.uint8), opacity


class Augmentation(PhotometricRates):
    """How crops vary.

    Each `*_rate` is a probability. The defaults only flip and turn by quarters.
    """

    # Scales near their geometric mean are the likeliest.
    scales: tuple[float, float] = (1.0, 1.0)
    rotation_rate: float = 0.0
    # The rate of cutting the crop in two, for each axis. Every pane shows a different image.
    split_rate: float = 0.0
    # The rate of aiming a pane at an object, with rare classes favoured, rather than anywhere.
    focus_rate: float = 0.0


@dataclass(frozen=True)
class Pane:
    """The part of a crop that shows one image, and what that image's labels leave out."""

    source: str
    # Left, top, right and bottom.
    bounds: tuple[int, int, int, int]
    unlabelled: tuple[int, ...]
    min_length: float


@dataclass(frozen=True)
class Crop:
    pixels: Pixels
    objects: Objects
    panes: list[Pane]

    @property
    def is_fully_labelled(self) -> bool:
        return not any(pane.unlabelled or pane.min_length for pane in self.panes)

    def unlabelled(self, boxes: Floats, class_count: int) -> Flags:
        """Flags, as (N, classes), where a box could be an unlabelled object of a class."""
        flags = np.zeros((len(boxes), class_count), bool)
        x, y = boxes[:, :2].clip(0, len(self.pixels) - 1).T
        for pane in self.panes:
            left, top, right, bottom = pane.bounds
            inside = np.flatnonzero((left <= x) & (x < right) & (top <= y) & (y < bottom))
            flags[inside[:, None], list(pane.unlabelled)] = True
            shaped = self.objects.boxes[~self.objects.upright]
            flags[inside[too_short_to_label(boxes[inside], shaped, pane.min_length)]] = True
        return flags


class CropSampler:
    def __init__(
        self, sets: Sequence[TrainingSet], *, size: int, augmentation: Augmentation, seed: int
    ) -> None:
        self.size, self.augmentation, self.seed = size, augmentation, seed
        self._samplers = [_PaneSampler(own, augmentation) for own in sets]
        self._set_odds = np.cumsum([own.weight for own in sets])

    def __getitem__(self, index: int) -> Crop:
        rng = np.random.default_rng([self.seed, index])
        pixels = np.empty((self.size, self.size, 3), np.uint8)
        parts, panes = [], []
        columns, rows = self._cuts(rng), self._cuts(rng)
        for top, bottom in pairwise(rows):
            for left, right in pairwise(columns):
                pane = np.array([right - left, bottom - top])
                sampler = self._samplers[len(self._samplers) > 1 and _draw(rng, self._set_odds)]
                source, matrix = sampler.aim(rng, pane)
                shown, data = _warp(source, matrix, pane), sampler.data
                objects = _move_objects(source.objects, matrix, pane, data.round_classes)
                if rng.random() < self.augmentation.cloud_rate:
                    shown, opacity = add_clouds(rng, shown)
                    objects = _under_cloud(objects, opacity)
                pixels[top:bottom, left:right] = recolour(rng, shown, self.augmentation)
                objects.boxes[:, :2] += left, top
                parts.append(objects)
                shortest = data.min_length * math.hypot(*matrix[0, :2])
                panes.append(
                    Pane(source.name, (left, top, right, bottom), data.unlabelled, shortest)
                )
        return Crop(pixels, Objects.join(parts), panes)

    def _cuts(self, rng: np.random.Generator) -> list[int]:
        if rng.random() < self.augmentation.split_rate:
            return [0, round(self.size * rng.uniform(0.35, 0.65)), self.size]
        return [0, self.size]


class _PaneSampler:
    """Chooses what a pane shows of one set."""

    def __init__(self, data: TrainingSet, augmentation: Augmentation) -> None:
        self.data, self._augmentation, images = data, augmentation, data.images
        self._image_odds = np.cumsum([float(own.image.width * own.image.height) for own in images])
        self._focuses, self._focus_odds = _weigh_objects(images)
        self._alarm_odds = np.cumsum([len(own.false_alarms) ** 0.5 for own in images])

    def aim(self, rng: np.random.Generator, pane: Floats) -> tuple[LabelledImage, Floats]:
        """An image, and the 2×3 similarity that takes its coordinates to the pane's."""
        low, high = np.log(self.data.scales or self._augmentation.scales)
        scale = math.exp(rng.uniform(low, high, 2).mean())
        free = rng.random() < self._augmentation.rotation_rate
        angle = rng.uniform(0, 2 * math.pi) if free else rng.integers(4) * math.pi / 2
        cos, sin, mirror = math.cos(angle), math.sin(angle), rng.choice([-1, 1])
        turn = np.array([[cos * mirror, -sin], [sin * mirror, cos]])

        if focus := self._focus(rng):
            source, box = focus
            # A large object shrinks into view, by half at most.
            scale = max(min(scale, pane.min() / box[2]), scale / 2)
            slack = np.maximum(pane - box[2] * scale, 0) / 2
            centre = box[:2] + turn.T @ rng.uniform(-slack, slack) / scale
        else:
            source = self.data.images[_draw(rng, self._image_odds)]
            centre = rng.uniform(0, [source.image.width, source.image.height])
        extent = np.array([source.image.width, source.image.height])
        # A turned pane may hang its corners over the edge, which teaches black collars.
        reach = np.minimum(np.abs(turn.T) @ pane, pane.max()) / (2 * scale)
        reach = np.minimum(reach, extent / 2)
        centre = np.clip(centre, reach, extent - reach)
        # Whole-pixel shifts keep an unscaled crop as sharp as the tiles that are served.
        return source, np.column_stack([scale * turn, np.round(pane / 2 - scale * turn @ centre)])

    def _focus(self, rng: np.random.Generator) -> tuple[LabelledImage, Floats] | None:
        """An image and the box in it to aim at, or None for anywhere."""
        if self._focuses and rng.random() < self._augmentation.focus_rate:
            image_index, object_index = self._focuses[_draw(rng, self._focus_odds)]
            source = self.data.images[image_index]
            return source, source.objects.boxes[object_index]
        if self._alarm_odds[-1] and rng.random() < _FALSE_ALARM_RATE:
            source = self.data.images[_draw(rng, self._alarm_odds)]
            return source, rng.choice(source.false_alarms)
        return None


def _draw(rng: np.random.Generator, cumulative_odds: Floats) -> int:
    return int(np.searchsorted(cumulative_odds, rng.random() * cumulative_odds[-1]))


def _weigh_objects(images: Sequence[LabelledImage]) -> tuple[list[tuple[int, int]], Floats]:
    """Every clear object, with cumulative odds that damp both common classes and crowded images."""
    focuses = [
        (i, int(j))
        for i, item in enumerate(images)
        for j in np.flatnonzero(~item.objects.difficult)
    ]
    clear = [item.objects.labels[~item.objects.difficult] for item in images]
    labels = np.concatenate(clear)
    odds = np.concatenate([np.bincount(own)[own] ** -0.5 for own in clear])
    class_share = np.bincount(labels)[labels] ** 0.4
    return focuses, np.cumsum(odds / np.bincount(labels, odds)[labels] * class_share)


def _warp(source: LabelledImage, matrix: Floats, pane: Floats) -> Pixels:
    """Reads only the window that the pane shows."""
    linear, shift = matrix[:, :2], matrix[:, 2]
    seen = (np.array([[0, 0], [1, 0], [0, 1], [1, 1]]) * pane - shift) @ np.linalg.inv(linear).T
    extent = np.array([source.image.width, source.image.height])
    start = np.clip(seen.min(axis=0) - 2, 0, extent - 1).astype(int)
    end = np.clip(seen.max(axis=0) + 2, start + 1, extent).astype(int)
    window = source.image.read(*start.tolist(), *(end - start).tolist())
    if (scale := np.linalg.norm(linear[0])) < 0.7:
        # Sampling alone would alias, which no sensor and no overview does.
        window = np.asarray(cv2.GaussianBlur(window, (5, 5), 0.35 / scale), np.uint8)
    # OpenCV puts a pixel's centre, not its corner, at whole coordinates.
    on_centres = np.column_stack([linear, linear @ (start + 0.5) + shift - 0.5])
    return np.asarray(cv2.warpAffine(window, on_centres, pane.tolist()), np.uint8)


def _move_objects(
    objects: Objects, matrix: Floats, pane: Floats, round_classes: Sequence[int]
) -> Objects:
    linear, boxes = matrix[:, :2], objects.boxes
    axes = np.column_stack([np.cos(boxes[:, 4]), np.sin(boxes[:, 4])]) @ linear.T
    centres = boxes[:, :2] @ linear.T + matrix[:, 2]
    sides = boxes[:, 2:4] * np.linalg.norm(linear[0])
    moved = canonical(np.column_stack([centres, sides, np.arctan2(axes[:, 1], axes[:, 0])]))
    is_round = np.isin(objects.labels, round_classes)
    moved[is_round, 4] = np.where(np.abs(moved[is_round, 4]) < math.pi / 4, 0, -math.pi / 2)
    visible = paired_intersections(moved, [*pane / 2, *pane, 0]) / sides.prod(axis=1)
    difficult = objects.difficult | (visible < MIN_VISIBLE_SHARE) | (moved[:, 2] < MIN_LENGTH)
    return replace(objects, boxes=moved, difficult=difficult)[visible > 0.05]


def _under_cloud(objects: Objects, opacity: Floats) -> Objects:
    x, y = np.clip(objects.boxes[:, :2], 0, np.array(opacity.shape[::-1]) - 1).astype(int).T
    cover = opacity[y, x]
    veiled = replace(objects, difficult=objects.difficult | (cover > _VEILED))
    # A large object can show round the cloud that covers its centre.
    return veiled[(cover < _HIDDEN) | (objects.boxes[:, 2] > 40)]
