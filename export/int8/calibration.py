"""The values that a float graph's maps take on typical tiles."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from skewbox.model.boxes import Floats, Pixels
from skewbox.model.onnx_runtime import onnxruntime

# A range holds every value of this share of the tiles. The rarest peaks are clipped.
_SHARE_OF_TILES = 0.6


@dataclass(frozen=True)
class Spread:
    """Of one map, by channel."""

    # (tiles, channels).
    lows: Floats
    highs: Floats
    mean: Floats

    @property
    def reach(self) -> Floats:
        return np.maximum(-self.lows, self.highs).max(axis=0)

    def range(self, divisors: Floats) -> tuple[float, float]:
        """One range for all channels, once each is divided. It includes zero, which pads."""
        low = np.quantile((self.lows / divisors).min(axis=1), 1 - _SHARE_OF_TILES)
        high = np.quantile((self.highs / divisors).max(axis=1), _SHARE_OF_TILES)
        return min(float(low), 0.0), max(float(high), 1e-6)


def measure(
    model: onnx.ModelProto, names: Sequence[str], tiles: Iterable[Pixels]
) -> dict[str, Spread]:
    """The spread of each named (B, C, H, W) map."""
    probed = onnx.ModelProto()
    probed.CopyFrom(model)
    probed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    session = onnxruntime.InferenceSession(
        probed.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
    seen: dict[str, list[list[Floats]]] = {name: [] for name in names}
    for tile in tiles:
        for name, values in zip(names, session.run(names, {"tiles": tile[None]}), strict=True):
            flat = values.reshape(values.shape[1], -1)
            seen[name].append([flat.min(axis=1), flat.max(axis=1), flat.mean(axis=1)])
    spreads = {}
    for name, rows in seen.items():
        lows, highs, means = np.moveaxis(np.array(rows, np.float64), 1, 0)
        spreads[name] = Spread(lows, highs, means.mean(axis=0))
    return spreads
