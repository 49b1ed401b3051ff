"""Makes a training picture look as if another sensor had taken it, on another day."""

import math

import cv2
import numpy as np

from skewbox.model.boxes import Floats, Pixels
from skewbox.model.config import Record

_LUMA = np.array([0.299, 0.587, 0.114])
_LEVELS = np.arange(256) / 255


class Sensors(Record):
    """Each is a probability."""

    colour_rate: float = 0.0
    grey_rate: float = 0.0
    # Of turning every hue, as false colour does. Otherwise any blue rectangle is a pool.
    hue_rate: float = 0.0
    blur_rate: float = 0.0
    # Of another tone curve, as other stretches and haze give.
    tone_rate: float = 0.0
    noise_rate: float = 0.0
    cloud_rate: float = 0.0


def recolour(rng: np.random.Generator, pixels: Pixels, rates: Sensors) -> Pixels:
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
