"""Times the bundled model on real 1024² tiles, from pixels in memory to final boxes.

python benchmarks/tiles.py DOTA_FOLDER/images [BACKEND]
"""

import statistics
import sys
import time
from pathlib import Path

from scenes import mosaic

from skewbox.service.cli.shared import chosen_runtime
from skewbox.service.inference.batcher import Batcher

SIDE, COUNT = 1024, 8


def main(folder, backend="auto"):
    scene = mosaic(Path(folder), SIDE * COUNT)
    tiles = scene.reshape(COUNT, SIDE, COUNT, SIDE, 3).swapaxes(1, 2).reshape(-1, SIDE, SIDE, 3)
    with Batcher(chosen_runtime(None, backend, None)) as batcher:

        def milliseconds_each(some):
            started = time.perf_counter()
            for future in [batcher.submit(tile) for tile in some]:
                future.result()
            return 1000 * (time.perf_counter() - started) / len(some)

        milliseconds_each(tiles[:8])
        alone = sorted(milliseconds_each([tile]) for tile in tiles)
        together = statistics.median(milliseconds_each(tiles) for _ in range(3))
    print(
        f"One tile at a time: median {statistics.median(alone):.0f} ms, slowest {alone[-1]:.0f} ms"
    )
    print(f"With every stream busy: {together:.0f} ms a tile")


if __name__ == "__main__":
    main(*sys.argv[1:])
