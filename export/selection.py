"""Chooses how a model runs. A GPU backend serves only after it has passed validation."""

import logging
import shutil
from pathlib import Path
from typing import cast, get_args

from skewbox.export import hardware
from skewbox.export.backends import (
    BACKENDS,
    BackendSpec,
    backends_for,
    specs_for,
)
from skewbox.export.runtimes.base import BaseRuntime
from skewbox.export.validation import has_passed, validate_backend
from skewbox.model.config import Precision
from skewbox.model.errors import BackendError
from skewbox.model.store.card import INT8_TRUNK_FILE, ModelCard, read_card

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
    faster = BACKENDS[backend].precisions[-1]
    reduced = {"int8": card.int8_accuracy, "fp16": card.fp16_accuracy}.get(faster)
    if faster == "int8" and hardware.int8_blocked_reason(card):
        return "fp32"
    if card.accuracy is None or reduced is None:
        return "fp32"
    before, after = (own.weighted_map50(card.accuracy.objects) for own in (card.accuracy, reduced))
    allowed = min(MAX_AUTOMATIC_LOSS[faster], _MAX_LOST_SHARE * before)
    return faster if before - after < allowed else "fp32"


def load_runtime(
    model: Path, cache: Path, backend: str = "auto", precision: str = "auto"
) -> BaseRuntime:
    """Opens a model on a backend.

    `auto` takes TensorRT, then CUDA, then the CPU. A named one never gives way to another.
    """
    if backend not in ("auto", *BACKENDS):
        raise BackendError(f"backend {backend} is not available; use auto, {', '.join(BACKENDS)}")
    card = read_card(model)
    if not (model / INT8_TRUNK_FILE).is_file():
        card = card.model_copy(update={"int8_accuracy": None})
    names = [backend]
    if backend == "auto":
        on_gpu = [name for name in backends_for(card) if BACKENDS[name].on_gpu]
        names = [*(on_gpu if hardware.gpu_identity() else ()), "onnxruntime"]
    failures: list[str] = []
    for name in names:
        for spec in specs_for(name, choose_precision(precision, name, card)):
            if blocked_reason := spec.blocked_reason(card):
                failures.append(f"{spec} cannot run: {blocked_reason}")
                break
            try:
                runtime = _open(spec, model, cache)
            except (BackendError, RuntimeError) as error:
                # torch raises RuntimeError when another program has taken the GPU's memory.
                failures.append(f"{spec} failed: {str(error).splitlines()[0]}")
                continue
            runtime.warnings = tuple(f"Running as {spec}, since {failure}." for failure in failures)
            for warning in runtime.warnings:
                _log.warning(warning)
            return runtime
    raise BackendError("; ".join(failures))


def _open(spec: BackendSpec, model: Path, cache: Path) -> BaseRuntime:
    if not BACKENDS[spec.backend].on_gpu:
        return spec.open(model, cache)
    engines = spec.cache_folder(cache, model)
    if has_passed(engines):
        try:
            return spec.open(model, engines)
        except BackendError:
            # The stored engine is damaged, so it is built again.
            shutil.rmtree(engines)
    _log.info("Preparing and checking %s, which can take minutes the first time", spec)
    if failure := validate_backend(spec, model, engines).failure:
        raise BackendError(failure)
    return spec.open(model, engines)
