import threading

import numpy as np
import pytest

from harness.painted import PaintRuntime, paint
from skewbox.service.inference.batcher import Batcher


class HeldRuntime(PaintRuntime):
    """Keeps its one stream busy until released, and records each batch's shape."""

    streams = 1

    def __init__(self):
        super().__init__()
        self.started, self.release, self.batches = threading.Event(), threading.Event(), []

    def detect(self, tiles):
        self.started.set()
        self.release.wait(30)
        self.batches.append(tiles.shape[:3])
        return super().detect(tiles)


def tile_with(count, side=256):
    return paint(side, side, [(30 + 50 * i, 100, 30, 10, 0) for i in range(count)])


def test_waiting_tiles_of_one_shape_share_a_call_and_keep_their_own_results():
    runtime = HeldRuntime()
    with Batcher(runtime) as batcher:
        futures = [batcher.submit(tile_with(0))]
        runtime.started.wait(30)
        futures += [
            batcher.submit(tile_with(n, side)) for n, side in [(1, 256), (2, 256), (3, 384)]
        ]
        assert batcher.submit(tile_with(4, 512)).cancel()
        runtime.release.set()
        assert [len(future.result().detections) for future in futures] == [0, 1, 2, 3]
    assert runtime.batches == [(1, 256, 256), (2, 256, 256), (1, 384, 384)]
    assert not batcher.running


def test_a_failure_reaches_its_caller_and_the_stream_carries_on():
    with Batcher(PaintRuntime()) as batcher:
        for _ in range(2 * batcher.depth):
            with pytest.raises(AssertionError):
                batcher.submit(np.zeros((7, 7, 3), np.uint8)).result()
        assert len(batcher.submit(tile_with(2)).result().detections) == 2


def test_background_tiles_give_way_but_are_not_starved():
    runtime = HeldRuntime()
    runtime.batch_size = 1
    with Batcher(runtime) as batcher:
        futures = [batcher.submit(tile_with(0))]
        runtime.started.wait(30)
        futures += [batcher.background.submit(tile_with(0, 384)) for _ in range(batcher.depth)]
        futures += [batcher.submit(tile_with(0)) for _ in range(batcher.depth)]
        runtime.release.set()
        for future in futures:
            future.result()
    assert [side for _, side, _ in runtime.batches] == [256] * 7 + [384, 256, 256] + [384] * 7
