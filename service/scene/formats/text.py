"""Filling in a template for many rows at once, which is several times faster than row by row."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from pydantic_core import to_json

Words = NDArray[np.object_]


def words(numbers: NDArray[np.number], unknown: bytes = b"null") -> Words:
    """Each number in its shortest exact form, in an array of the same shape."""
    text = to_json(numbers.ravel().tolist(), inf_nan_mode="null")[1:-1]
    spelt = text.replace(b"null", unknown).split(b",")
    return np.fromiter(spelt, object, numbers.size).reshape(numbers.shape)


def pick(names: Sequence[bytes], labels: NDArray[np.integer]) -> Words:
    return np.array(names, object)[labels]


def literal(text: bytes) -> bytes:
    """For users' text that becomes part of a template."""
    return text.replace(b"%", b"%%")


def fill(template: bytes, *columns: Words) -> bytes:
    """`template` once a row. Each column, (N,) or (N, k), fills the next one or k of its `%b`."""
    cells = np.column_stack(columns)
    return (template * len(cells)) % tuple(cells.ravel().tolist())
