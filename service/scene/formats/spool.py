"""For formats whose start is known only once their end has been written."""

import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from skewbox.service.scene.formats.table import Table

_BYTES_AT_A_TIME = 1 << 20


def spooled(table: Table, save: Callable[[Table, Path], None], suffix: str) -> Iterator[bytes]:
    """What `save` writes to a temporary path. It may put other files beside that one."""
    with tempfile.TemporaryDirectory(dir=table.scratch) as folder:
        path = Path(folder, f"detections{suffix}")
        save(table, path)
        with path.open("rb") as file:
            while piece := file.read(_BYTES_AT_A_TIME):
                yield piece
