"""An imported YOLO-OBB graph on ONNX Runtime."""

from pathlib import Path

import numpy as np

from skewbox.export.runtimes.base import BaseRuntime, TileResult
from skewbox.export.runtimes.onnx import Sessions
from skewbox.model.config import SCORE_FLOOR
from skewbox.model.store.card import YOLO_FILE, ModelCard, model_file
from skewbox.model.structures.boxes import Floats, Pixels, canonical
from skewbox.model.structures.detections import Detections
from skewbox.model.structures.nms import probiou_nms

# What these models are padded with and suppressed at by the library that trains them.
_GREY = 114 / 255
_MAX_LIKENESS = 0.7
_CROWDED_SCORE = 0.2


class YoloRuntime(BaseRuntime):
    """A tile that is smaller than the graph's fixed shape is padded."""

    def __init__(self, folder: Path, card: ModelCard, sessions: Sessions) -> None:
        assert card.yolo is not None
        self.card, self._graph, self._sessions = card, card.yolo, sessions
        self.backend, self.streams = sessions.backend, sessions.streams
        self.batch_size = card.yolo.batch
        # One thread a tile, since more would change how attention's sums round.
        self._session = sessions.open(model_file(folder, YOLO_FILE))

    def detect(self, tiles: Pixels) -> list[TileResult]:
        return [self._select(found) for found in self.run_graph(tiles, SCORE_FLOOR)]

    def run_graph(self, tiles: Pixels, floor: float = -1) -> list[Detections]:
        """Each tile's boxes that score above `floor`, as the graph gives them."""
        read = _best_classes if self._graph.output == "anchors" else _listed_boxes
        found = []
        for first in range(0, len(tiles), self.batch_size):
            some = tiles[first : first + self.batch_size]
            images = self._images(some)
            inputs = {self._session.get_inputs()[0].name: images}
            (outputs,) = self._sessions.run(self._session, inputs)
            found += [read(output, floor) for output in outputs[: len(some)]]
        return found

    def _images(self, tiles: Pixels) -> Floats:
        count, height, width, _ = tiles.shape
        images = np.empty((self.batch_size, 3, *(self._graph.shape or (height, width))), np.float32)
        if images.size > tiles.size:
            images.fill(_GREY)
        images[:count, :, :height, :width] = tiles.transpose(0, 3, 1, 2)
        images[:count, :, :height, :width] /= 255
        return images.astype(np.float16) if self._graph.half_input else images

    def _select(self, found: Detections) -> TileResult:
        crowded = self._is_crowded(found)
        # Half precision can overflow, and a box without area is not an object.
        sound = np.isfinite(found.boxes).all(axis=1) & (found.boxes[:, 2:4] > 0).all(axis=1)
        found = found[np.flatnonzero(sound)]
        found = Detections(canonical(found.boxes), found.scores, found.labels)
        if self._graph.output == "anchors":
            order = probiou_nms(found.boxes, found.scores, found.labels, _MAX_LIKENESS)
        else:
            order = np.argsort(-found.scores, kind="stable")
        return TileResult(found[order], crowded)

    def _is_crowded(self, found: Detections) -> bool:
        cap = self._graph.max_detections
        if cap is None:
            return False
        if self._graph.output == "nms":
            # Its NMS sees only the best five times `cap` anchors, and an object takes about ten.
            return 2 * len(found) >= cap
        return int((found.scores > min(_CROWDED_SCORE, *self.card.min_scores)).sum()) >= cap


def _best_classes(output: Floats, floor: float) -> Detections:
    """Takes a column for each anchor: cx, cy, w, h, a score for each class, and the angle."""
    output = output.astype(np.float32, copy=False)
    columns = output[:, output[4:-1].max(axis=0) > floor].astype(np.float64)
    scores = columns[4:-1]
    return Detections(columns[[0, 1, 2, 3, -1]].T, scores.max(axis=0), scores.argmax(axis=0))


def _listed_boxes(output: Floats, floor: float) -> Detections:
    """Takes a row for each box: cx, cy, w, h, score, class and angle."""
    rows = output[output[:, 4] > floor].astype(np.float64)
    return Detections(rows[:, [0, 1, 2, 3, 6]], rows[:, 4], rows[:, 5].astype(np.int64))
