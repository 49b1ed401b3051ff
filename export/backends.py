"""Chooses how a model runs. A GPU backend serves only after it has passed a trial."""

import logging
import shutil
from pathlib import Path
from typing import cast, get_args

from skewbox.export import cpu, gpu
from skewbox.export.candidates import (
    BACKENDS,
    GPU_BACKENDS,
    Candidate,
    backends_for,
    candidates_for,
    precisions_of,
)
from skewbox.export.runtimes.base import BaseRuntime
from skewbox.export.trial import has_passed, run_trial
from skewbox.model.card import INT8_TRUNK_FILE, ModelCard, read_card
from skewbox.model.config import Precision
from skewbox.model.errors import BackendError

# The most weighted mAP50 that a precision may cost, for it to be chosen unasked.
MAX_AUTOMATIC_LOSS = {"fp16": 0.3, "int8": 0.5}
# A model that finds next to nothing has nothing to lose, so its small loss is no evidence.
_MAX_LOST_SHARE = 0.05

_log = logging.getLogger(__name__)


def parse_precision(name: str) -> Precision:
    if name not in get_args(Precision):
        raise BackendError(f"precision {name} is not available; use auto, fp32, fp16 or int8")
    return cast(Precision, name)


def choose_precision(name: str, backend: str, card: ModelCard) -> Precision:
    if name != "auto":
        return parse_precision(name)
    faster: Precision
    if backend == "onnxruntime" and cpu.int8_obstacle(card) is None:
        faster, reduced = "int8", card.int8_accuracy
    elif backend in GPU_BACKENDS and "fp16" in precisions_of(backend):
        faster, reduced = "fp16", card.fp16_accuracy
    else:
        return "fp32"
    if card.accuracy is None or reduced is None:
        return "fp32"
    before, after = (own.weighted_map50(card.accuracy.objects) for own in (card.accuracy, reduced))
    allowed = min(MAX_AUTOMATIC_LOSS[faster], _MAX_LOST_SHARE * before)
    return faster if before - after < allowed else "fp32"


def load_runtime(
    model: Path, cache: Path, backend: str = "auto", precision: str = "auto"
) -> BaseRuntime:
    """`auto` takes TensorRT, then CUDA, then the CPU. A named one never gives way to another."""
    if backend not in ("auto", *BACKENDS):
        raise BackendError(f"backend {backend} is not available; use auto, {', '.join(BACKENDS)}")
    card = read_card(model)
    if not (model / INT8_TRUNK_FILE).is_file():
        card = card.model_copy(update={"int8_accuracy": None})
    names = [backend]
    if backend == "auto":
        on_gpu = GPU_BACKENDS if gpu.gpu_identity() else ()
        names = [*(name for name in on_gpu if name in backends_for(card)), "onnxruntime"]
    failures: list[str] = []
    for name in names:
        for candidate in candidates_for(name, choose_precision(precision, name, card)):
            if obstacle := candidate.obstacle(card):
                failures.append(f"{candidate} cannot run: {obstacle}")
                break
            try:
                runtime = _open(candidate, model, cache)
            except (BackendError, RuntimeError) as error:
                # torch raises RuntimeError when another program has taken the GPU's memory.
                failures.append(f"{candidate} failed: {str(error).splitlines()[0]}")
                continue
            runtime.warnings = tuple(
                f"Running as {candidate}, since {failure}." for failure in failures
            )
            for warning in runtime.warnings:
                _log.warning(warning)
            return runtime
    raise BackendError("; ".join(failures))


def _open(candidate: Candidate, model: Path, cache: Path) -> BaseRuntime:
    if candidate.backend not in GPU_BACKENDS:
        return candidate.open(model, cache)
    engines = candidate.cache_folder(cache, model)
    if has_passed(engines):
        try:
            return candidate.open(model, engines)
        except BackendError:
            # The stored engine is damaged, so it is built again.
            shutil.rmtree(engines)
    _log.info("Preparing and checking %s, which can take minutes the first time", candidate)
    if failure := run_trial(candidate, model, engines).failure:
        raise BackendError(failure)
    return candidate.open(model, engines)
