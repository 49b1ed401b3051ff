"""Searches the images of one `skewbox detect`, several at a time."""

import threading
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from rich import box
from rich.table import Column, Table
from rich.text import Text

from skewbox.model.errors import DeviceLostError, SkewboxError
from skewbox.service.cli.outputs import Outputs, write
from skewbox.service.cli.receipts import Receipts
from skewbox.service.cli.shared import messages, progress_bar
from skewbox.service.jobs.errors import StoppedError
from skewbox.service.jobs.expansion import Expansion, Image, distinct
from skewbox.service.jobs.finishing import overlap_warning
from skewbox.service.jobs.local import LocalExecutor
from skewbox.service.jobs.scoring import Checkpoints, score
from skewbox.service.scene.batcher import Batcher
from skewbox.service.scene.features import PIXEL_CRS
from skewbox.service.scene.footprints import overlapping
from skewbox.service.scene.formats import write_answer, write_answers
from skewbox.service.scene.mosaic import Piece, plan_mosaic
from skewbox.service.scene.options import DetectOptions
from skewbox.service.scene.pipeline import Answer
from skewbox.service.scene.search import BlockResult

_SKIPPED_NAMED = 10


class _Watch(Checkpoints):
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


class Batch:
    def __init__(
        self,
        batcher: Batcher,
        options: DetectOptions,
        outputs: Outputs,
        receipts: Receipts | None,
        *,
        mosaic: bool,
    ) -> None:
        self._executor, self._options = LocalExecutor(batcher), options
        self._outputs, self._receipts, self._mosaic = outputs, receipts, mosaic
        self._lock, self._stopping = threading.Lock(), threading.Event()
        self._counts: Counter[str] = Counter()
        self._outcomes: Counter[str] = Counter()
        self._footprints: dict[int, bytes] = {}
        # Answers that wait for all the others.
        self._held: dict[int, Piece] = {}
        self._done = 0.0

    def run(self, found: Expansion) -> bool:
        """Whether every image was searched."""
        images = list(dict.fromkeys(found.images))
        for file in found.skipped[:_SKIPPED_NAMED]:
            messages.print(f"{file.name}: skipped: {file.reason}")
        if len(found.skipped) > _SKIPPED_NAMED:
            messages.print(f"{len(found.skipped) - _SKIPPED_NAMED} more files were skipped")
        self._search_all(images)
        self._conclude(images)
        if self._receipts and self._receipts.fault:
            messages.print(f"warning: a second run will redo these images: {self._receipts.fault}")
        if self._outcomes["failed"] < len(images):
            self._summarise(len(images))
        return not self._outcomes["failed"]

    def _search_all(self, images: list[Image]) -> None:
        label, steps = ("Images", 1) if len(images) > 1 else (images[0].relative.name, 100)
        with progress_bar() as show, ThreadPoolExecutor(self._executor.lanes) as pool:

            def advance(share: float) -> None:
                with self._lock:
                    self._done += share
                    show(label, int(steps * self._done + 1e-6), steps * len(images))

            def attempt(index: int) -> None:
                watch = _Watch(self._stopping, advance)
                watch.proceed()
                outcome = self._attempt(index, images[index], watch)
                watch.reach(1)
                with self._lock:
                    self._outcomes[outcome] += 1

            try:
                list(pool.map(attempt, range(len(images))))
            finally:
                self._stopping.set()

    def _attempt(self, index: int, image: Image, watch: _Watch) -> str:
        try:
            if image.error:
                raise SkewboxError(image.error)
            return self._search(index, image, watch)
        except DeviceLostError:
            raise
        except SkewboxError as error:
            messages.print(f"skewbox: {error}")
        except OSError as error:
            messages.print(f"skewbox: {image.source.name}: {error}")
        return "failed"

    def _search(self, index: int, image: Image, watch: _Watch) -> str:
        receipts, target = self._receipts, self._outputs.targets.get(image)
        if receipts and target:
            key = receipts.key(image.source)
            if (counts := receipts.counts(target, key)) is not None:
                self._count(counts)
                return "skipped as done"
        scored = score(image.source, self._options, self._executor, watch, mosaic=self._mosaic)
        if scored.footprint:
            self._footprints[index] = scored.footprint
        if self._mosaic or self._outputs.combined:
            self._held[index] = scored.piece
        else:
            self._deliver(image, scored.piece.answer)
        if receipts and target:
            receipts.add(target, key, scored.piece.answer.metadata.counts)
        return "searched"

    def _conclude(self, images: list[Image]) -> None:
        footprints, held = dict(sorted(self._footprints.items())), dict(sorted(self._held.items()))
        warnings = []
        if self._mosaic:
            for index, edit in plan_mosaic(footprints, held.__getitem__).items():
                held[index] = edit.apply(held[index])
            if unplaced := len(held) - len(footprints):
                warnings.append(f"{unplaced} of the images have no location, so were not merged.")
        elif indices := overlapping(footprints):
            names = [images[index].source.name for index in indices]
            warnings.append(overlap_warning(len(names), names, "--mosaic"))
        for index, piece in held.items():
            self._deliver(images[index], piece.answer)
        if self._outputs.combined and held:
            names = list(distinct(images[index].source.name for index in held))
            self._combine(names, [piece.answer for piece in held.values()], warnings)
        for warning in warnings:
            messages.print(f"warning: {warning}")

    def _deliver(self, image: Image, answer: Answer) -> None:
        outputs = self._outputs
        if not outputs.combined:
            target = outputs.targets.get(image, outputs.file)
            write(write_answer(answer, self._options.format), target)
        if outputs.preview:
            from skewbox.service.scene.preview import draw_preview

            draw_preview(image.source, answer, outputs.preview)
        self._count(answer.metadata.counts)
        for warning in answer.metadata.warnings:
            messages.print(f"{image.source.name}: warning: {warning}")

    def _combine(self, names: list[str], answers: list[Answer], warnings: list[str]) -> None:
        systems = Counter(answer.metadata.crs for answer in answers)
        crs = next((system for system in systems if system != PIXEL_CRS), PIXEL_CRS)
        if len(systems) > 1:
            warnings.append(
                f"{systems[PIXEL_CRS]} of the images have no location, so their objects have no "
                "geometry. -o FOLDER gives them in pixels."
            )
        if failed := self._outcomes["failed"]:
            warnings.append(f"{failed} of the images failed, and have no results.")
        metadata = answers[0].metadata.model_dump(include={"model", "backend", "precision"})
        metadata |= {"crs": crs, "mosaic": self._mosaic, "images": len(answers)}
        metadata |= {"counts": dict(self._counts), "warnings": warnings}
        named = zip(names, answers, strict=True)
        pieces = write_answers(named, self._options.format, crs=crs, metadata=metadata)
        write(pieces, self._outputs.file)

    def _count(self, counts: dict[str, int]) -> None:
        with self._lock:
            self._counts.update(counts)

    def _summarise(self, total: int) -> None:
        table = Table(
            "Class", Column("Objects", justify="right"), box=box.SIMPLE_HEAD, show_edge=False
        )
        for name, count in self._counts.most_common():
            table.add_row(Text(name), f"{count:,}")
        messages.print(table if self._counts else "Nothing found")
        if total > 1 or self._outcomes["skipped as done"]:
            outcomes = ", ".join(f"{n:,} {outcome}" for outcome, n in self._outcomes.items())
            messages.print(f"Images: {outcomes}")
