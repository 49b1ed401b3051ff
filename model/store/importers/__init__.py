"""Importers, which turn weights that other libraries trained into model folders."""

import os
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from skewbox.model.errors import ModelError


@dataclass(frozen=True, kw_only=True)
class ImportOptions:
    """What a user says of the weights. None leaves it to the file."""

    name: str
    gsd: float | None = None
    classes: Sequence[str] | None = None
    licence: str | None = None

    def card_fields(
        self, source: Path, class_count: int, classes: Sequence[str] | None, licence: str | None
    ) -> dict[str, Any]:
        """Makes the card's fields that a user may choose.

        `classes` and `licence` are the file's own.
        """
        names = tuple(self.classes or classes or ())
        if len(names) != class_count or not all(names):
            raise ModelError(
                f"{source} has {class_count} classes, and there are names for "
                f"{sum(map(bool, names))}; list them in order, as in --classes ship,plane"
            )
        ((commonest, uses),) = Counter(names).most_common(1)
        if uses > 1:
            raise ModelError(f"two classes are named {commonest!r}; rename them with --classes")
        return {
            "name": self.name,
            "classes": names,
            "gsd_range_m": self.gsd and (self.gsd, self.gsd),
            "licence": self.licence or licence or "not stated",
        }


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yields a temporary folder that becomes `path` once the block has ended without an error."""
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise ModelError(f"{path} already exists and is not an empty folder; choose another -o")
    path = path.resolve()
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    partial.mkdir(parents=True)
    try:
        yield partial
        # This fails, and replaces nothing, if another program has filled `path` meanwhile.
        partial.rename(path)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
