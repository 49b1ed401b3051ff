"""A finished input as bytes, which need neither the image nor the model to be read."""

import json

import numpy as np

from skewbox.model.detections import Detections
from skewbox.service.scene.features import Features
from skewbox.service.scene.mosaic import Piece
from skewbox.service.scene.pipeline import Answer, Metadata

_VERSION = 1
# The widths of box, score, label, outline, length, width and azimuth. A mosaic's corners follow.
_COLUMNS = (5, 1, 1, 8, 1, 1, 1)


def pack(piece: Piece) -> bytes:
    """A line of JSON, then a row of little-endian doubles for each object."""
    answer, features = piece.answer, piece.answer.features
    found = features.detections
    columns = [found.boxes, found.scores, found.labels, features.outlines.reshape(-1, 8)]
    columns += [features.lengths, features.widths, features.azimuths]
    if piece.ground is not None:
        columns.append(piece.ground.reshape(-1, 8))
    rows = np.column_stack(columns).astype("<f8", copy=False)
    head = {
        "version": _VERSION,
        "columns": rows.shape[1],
        "classes": answer.classes,
        "metadata": answer.metadata.model_dump(),
    }
    return json.dumps(head).encode() + b"\n" + rows.tobytes()


def unpack(stored: bytes) -> Piece:
    end = stored.index(b"\n")
    head = json.loads(stored[:end])
    rows = np.frombuffer(stored[end + 1 :], "<f8").reshape(-1, head["columns"])
    boxes, scores, labels, outlines, *measured, ground = np.hsplit(rows, np.cumsum(_COLUMNS))
    found = Detections(boxes, scores[:, 0], labels[:, 0].astype(np.int64))
    features = Features(found, outlines.reshape(-1, 4, 2), *(column[:, 0] for column in measured))
    answer = Answer(features, tuple(head["classes"]), Metadata.model_validate(head["metadata"]))
    return Piece(answer, ground.reshape(-1, 4, 2) if ground.shape[1] else None)
