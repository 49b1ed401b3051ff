"""One input's picture: how to open it as the model did, and where its stored tiles are."""

import hashlib
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

from skewbox.model.files import replacing
from skewbox.service.jobs.store import Store
from skewbox.service.scene.errors import ChangedError, MissingError
from skewbox.service.scene.pipeline import Metadata
from skewbox.service.scene.pyramid import Pyramid, first_stored_level
from skewbox.service.scene.raster import Source, open_raster
from skewbox.service.scene.scene import Scene, open_scene
from skewbox.service.scene.sources.files import Files
from skewbox.service.scene.sources.supervision import naming_a_full_disk

# Of the stored tiles' layout.
_VERSION = 1
_RECORDING = threading.Lock()


@dataclass(frozen=True)
class Picture:
    source: Source
    metadata: Metadata
    pyramid: Pyramid
    # Of the files that it was first shown from.
    fingerprint: str

    @contextmanager
    def open(self) -> Iterator[Scene]:
        metadata = self.metadata
        with open_scene(self.source, bands=metadata.bands, rescale=metadata.rescale) as scene:
            if not self.source.uploaded and _fingerprint(scene.files) != self.fingerprint:
                raise _changed(self.source)
            yield scene


def find_picture(store: Store, job: str, index: int) -> Picture:
    """Decodes no pixels. Refuses an input that is no longer what was searched."""
    source, answer = store.finished_input(job, index)
    with store.open(job) as database:
        searched = database.state().updated
    metadata, folder = answer.metadata, store.root / job / f"picture-{index}.v{_VERSION}"
    source = replace(source, scratch=folder)
    with naming_a_full_disk():
        folder.mkdir(exist_ok=True)
        try:
            with open_raster(source) as dataset:
                first, files, shape = first_stored_level(dataset), dataset.inputs, dataset.shape
        except MissingError:
            raise MissingError(f"{source.name} is no longer where it was searched") from None
        # An orientation tag may have turned it.
        if sorted(shape) != sorted((metadata.height, metadata.width)):
            raise _changed(source)
        if not source.uploaded:
            _check_unchanged(files, folder / "fingerprint", searched)
    pyramid = Pyramid(metadata.width, metadata.height, first, folder)
    return Picture(source, metadata, pyramid, _fingerprint(files))


def _check_unchanged(files: Files, record: Path, searched: datetime) -> None:
    if not record.exists():
        # Unlike the time of writing, this one moves when an older file is put in its place.
        times = [path.stat().st_ctime for path in files.versions if isinstance(path, Path)]
        if max(times, default=0) > searched.timestamp():
            raise _changed(files.source)
        with _RECORDING, replacing(record) as partial:
            partial.write_text(_fingerprint(files))
    if record.read_text() != _fingerprint(files):
        raise _changed(files.source)


def _fingerprint(files: Files) -> str:
    return hashlib.sha256("\n".join(sorted(files.versions.values())).encode()).hexdigest()


def _changed(source: Source) -> ChangedError:
    return ChangedError(f"{source.name} has changed since it was searched; search it again")
