"""Convolution weights, as integers and for packed pixels."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from skewbox.model.boxes import Floats

PIXELS_A_GROUP = 4


@dataclass(frozen=True)
class Kernel:
    # (outputs, inputs of a group, rows, columns).
    weight: Floats
    bias: Floats
    groups: int
    strides: tuple[int, ...]
    # Top, left, bottom, right.
    pads: tuple[int, ...]

    def by_input(self, values: Floats) -> Floats:
        """One value for each input channel, shaped to multiply the weights."""
        grouped = values.reshape(self.groups, -1)
        return np.repeat(grouped, len(self.weight) // self.groups, axis=0)[..., None, None]

    def rescaled(self, inputs: Floats, outputs: Floats) -> "Kernel":
        """For maps whose channels are stored divided by these."""
        weight = self.weight * self.by_input(inputs) / outputs[:, None, None, None]
        return replace(self, weight=weight, bias=self.bias / outputs)

    def rounded(self, input_mean: Floats) -> tuple[NDArray[np.int8], Floats, Floats]:
        """Integers, each output's step, and a bias that cancels the rounding's mean effect."""
        reach = np.abs(self.weight).max(axis=(1, 2, 3))
        if self.weight.shape[1] > 1:
            # Without VNNI, the products of two neighbouring channels are summed in 16 bits.
            pairs = self.weight[:, ::2] + self.weight[:, 1::2]
            reach = np.maximum(reach, np.abs(pairs).max(axis=(1, 2, 3)))
        # The floor keeps the bias of a dead channel within 32 bits.
        reach = np.maximum(reach, 1e-3 * np.abs(self.bias) + 1e-9)
        steps = reach[:, None, None, None] / 127
        integers = np.round(self.weight / steps)
        drift = ((integers * steps - self.weight) * self.by_input(input_mean)).sum(axis=(1, 2, 3))
        return integers.astype(np.int8), steps.ravel(), self.bias - drift


def for_packed_pixels(stem: Kernel) -> Kernel:
    """The same stride-2 stem, reading four pixels as twelve channels and writing two as one.

    Integer convolutions are several times slower on three channels, and neither view costs a copy.
    """
    outputs, channels, rows, columns = stem.weight.shape
    pad = stem.pads[1]
    before, after = -(-pad // PIXELS_A_GROUP), (columns + 1 - pad) // PIXELS_A_GROUP
    wide = np.zeros((2, outputs, channels, rows, (before + 1 + after) * PIXELS_A_GROUP))
    for half in range(2):
        start = before * PIXELS_A_GROUP - pad + 2 * half
        wide[half, ..., start : start + columns] = stem.weight
    packed = wide.reshape(2 * outputs, channels, rows, -1, PIXELS_A_GROUP).transpose(0, 4, 1, 2, 3)
    return Kernel(
        weight=packed.reshape(2 * outputs, PIXELS_A_GROUP * channels, rows, -1),
        bias=np.tile(stem.bias, 2),
        groups=1,
        strides=(2, 1),
        pads=(stem.pads[0], before, stem.pads[2], after),
    )
