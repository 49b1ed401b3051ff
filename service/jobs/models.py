"""Finds the very model and precision that a job began with."""

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from skewbox.export.backends import load_runtime
from skewbox.model.card import model_digest
from skewbox.model.errors import BackendError, DeviceLostError, ModelError
from skewbox.service.jobs.records import Order
from skewbox.service.scene.batcher import Batcher
from skewbox.service.settings import Settings

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Served:
    folder: Path
    digest: str
    batcher: Batcher


class Models:
    def __init__(self, settings: Settings, served: Mapping[str, Served]) -> None:
        """`served` is by name, with the default first."""
        self._settings, self.served = settings, served

    def serving(self, order: Order) -> Served | None:
        return next((s for s in self.served.values() if s.digest == order.model_digest), None)

    def folder(self, order: Order) -> Path:
        if served := self.serving(order):
            return served.folder
        try:
            if model_digest(Path(order.model_folder)) == order.model_digest:
                return Path(order.model_folder)
        except (ModelError, OSError):
            pass
        raise ModelError(
            f"the model {order.model} has changed or gone since the job began; submit the "
            "unfinished inputs again"
        )

    @contextmanager
    def batcher(self, order: Order, precision: str | None) -> Iterator[Batcher]:
        """The server's own if it will do, and otherwise one for this job alone."""
        served, settings = self.serving(order), self._settings
        if served and precision in (None, served.batcher.runtime.precision):
            yield served.batcher.background
            return
        try:
            runtime = load_runtime(
                self.folder(order), settings.engine_cache, settings.backend, precision or "auto"
            )
        except BackendError as error:
            raise ModelError(
                f"the job began with the model {order.model} in {precision} precision, and {error}"
            ) from None
        with Batcher(runtime, exit_for_restart) as batcher:
            yield batcher


def exit_for_restart(error: DeviceLostError) -> None:
    """A tidy shutdown could hang on the GPU, and staying up would only look healthy."""
    _log.critical("Exiting, since %s", error)
    os._exit(70)
