"""Searches the images of one `skewbox detect`, several at a time."""

import threading
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from skewbox.model.errors import DeviceLostError, SkewboxError
from skewbox.service.batch.inputs import Expansion, InputImage, distinct
from skewbox.service.batch.manifest import Written, answer_key
from skewbox.service.batch.outputs import OutputFiles, Outputs
from skewbox.service.batch.summary import Summary
from skewbox.service.core.errors import StoppedError
from skewbox.service.core.limits import Supervisor, supervised
from skewbox.service.geo.georeferencing import PIXEL_CRS
from skewbox.service.inference.batcher import Batcher
from skewbox.service.inference.blocks import BlockResult
from skewbox.service.inference.options import DetectOptions
from skewbox.service.inference.pipeline import Checkpoints, LocalExecutor, detect
from skewbox.service.inference.results import SceneResult
from skewbox.service.writers import write_result, write_results

_SKIPPED_NAMED = 10
_FOR_PIXELS = "-o FOLDER gives them in pixels."


class _Progress(Supervisor, Checkpoints):
    """Reports how far one image has got, and stops it when the batch stops."""

    def __init__(self, stopping: threading.Event, advance: Callable[[float], None]) -> None:
        self._stopping, self._advance, self._share = stopping, advance, 0.0

    def proceed(self, pixels: int = 0) -> None:
        if self._stopping.is_set():
            raise StoppedError

    def keep(self, index: int, result: BlockResult, share: float) -> None:
        self.reach(share)

    def reach(self, share: float) -> None:
        self._advance(share - self._share)
        self._share = share


class LocalBatch:
    def __init__(
        self,
        batcher: Batcher,
        options: DetectOptions,
        outputs: Outputs,
        files: OutputFiles,
        *,
        recipe: tuple[str, ...] | None,
        mosaic: bool,
        tell: Callable[[str], None],
    ) -> None:
        """Prepares a run. With a `recipe`, answers that were made by it before are kept."""
        self._tell, self._recipe = tell, recipe
        self._executor, self._options = LocalExecutor(batcher), options
        self._outputs, self._files, self._mosaic = outputs, files, mosaic
        self._lock, self._stopping = threading.Lock(), threading.Event()
        self.summary = Summary()
        self.outcomes: Counter[str] = Counter()
        self._footprints: dict[int, bytes] = {}
        # Answers that wait for all the others.
        self._held: dict[int, SceneResult] = {}
        self._done = 0.0

    def run(self, found: Expansion, show: Callable[[str, int, int], None]) -> None:
        """Detects and writes. `show` is told a label, the work done and the work in all."""
        images = list(dict.fromkeys(found.images))
        for file in found.skipped[:_SKIPPED_NAMED]:
            self._tell(f"{file.name}: skipped: {file.reason}")
        if len(found.skipped) > _SKIPPED_NAMED:
            self._tell(f"{len(found.skipped) - _SKIPPED_NAMED} more files were skipped")
        self.summary.total = len(images)
        self._detect_all(images, show)
        self.summary.failed = self.outcomes["failed"]
        self._finalise(images)
        if fault := self._files.fault:
            self._tell(f"warning: a second run will need --overwrite, and redo these: {fault}")

    def _detect_all(self, images: list[InputImage], show: Callable[[str, int, int], None]) -> None:
        label, steps = ("Images", 1) if len(images) > 1 else (images[0].relative.name, 100)
        with ThreadPoolExecutor(self._executor.threads) as pool:

            def advance(share: float) -> None:
                with self._lock:
                    self._done += share
                    show(label, int(steps * self._done + 1e-6), steps * len(images))

            def attempt(index: int) -> None:
                progress = _Progress(self._stopping, advance)
                progress.proceed()
                outcome = self._attempt(index, images[index], progress)
                progress.reach(1)
                with self._lock:
                    self.outcomes[outcome] += 1

            try:
                list(pool.map(attempt, range(len(images))))
            finally:
                self._stopping.set()

    def _attempt(self, index: int, image: InputImage, progress: _Progress) -> str:
        try:
            if image.error:
                raise SkewboxError(image.error)
            return self._detect(index, image, progress)
        except DeviceLostError:
            raise
        except SkewboxError as error:
            self._tell(f"skewbox: {error}")
        except OSError as error:
            self._tell(f"skewbox: {image.source.name}: {error}")
        return "failed"

    def _detect(self, index: int, image: InputImage, progress: _Progress) -> str:
        key = answer_key(image.source, self._recipe) if self._recipe else ""
        earlier = key and self._files.written(self._outputs.targets[image])
        if earlier and earlier.key == key:
            with self._lock:
                self.summary.add_counts(earlier.counts)
            self._warn(image, earlier.warnings)
            return "skipped as done"
        with supervised(progress):
            result = detect(
                image.source,
                self._executor,
                self._options,
                checkpoints=progress,
                mosaic=self._mosaic,
            )
        if result.footprint:
            self._footprints[index] = result.footprint
        if self._mosaic or self._outputs.combined:
            self._held[index] = result
        else:
            self._deliver(image, result, key)
        with self._lock:
            self.summary.add(image.source.name, result.metadata)
        return "searched"

    def _finalise(self, images: list[InputImage]) -> None:
        footprints, held = dict(sorted(self._footprints.items())), dict(sorted(self._held.items()))
        summary, names = self.summary, [image.source.name for image in images]
        held.update(
            summary.compare_inputs(
                footprints,
                held.__getitem__,
                names.__getitem__,
                mosaic=self._mosaic,
                option="--mosaic",
            )
        )
        for index, result in held.items():
            self._deliver(images[index], result)
        warnings = summary.warnings
        if self._outputs.combined and held:
            metadata = {
                "model": self._executor.card.name,
                "precision": self._executor.ran_on.precision,
                "mosaic": self._mosaic,
                **summary.file_metadata(PIXEL_CRS, _FOR_PIXELS),
            }
            named = zip(distinct(names[index] for index in held), held.values(), strict=True)
            crs, warnings = str(metadata["crs"]), summary.file_warnings(_FOR_PIXELS)
            pieces = write_results(named, self._options.format, crs=crs, metadata=metadata)
            self._files.write(pieces, self._outputs.file, Written())
        for warning in warnings:
            self._tell(f"warning: {warning}")

    def _deliver(self, image: InputImage, result: SceneResult, key: str = "") -> None:
        outputs, metadata = self._outputs, result.metadata
        if not outputs.combined:
            target = outputs.targets.get(image, outputs.file)
            written = Written(key, metadata.counts, metadata.warnings)
            self._files.write(write_result(result, self._options.format), target, written)
        if outputs.preview:
            from skewbox.service.writers.preview import draw_preview

            picture = draw_preview(image.source, result, outputs.preview)
            self._files.write([picture], outputs.preview, Written())
        self._warn(image, metadata.warnings)

    def _warn(self, image: InputImage, warnings: list[str]) -> None:
        for warning in warnings:
            self._tell(f"{image.source.name}: warning: {warning}")
