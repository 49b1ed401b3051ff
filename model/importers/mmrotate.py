"""MMRotate's Oriented R-CNN R50 checkpoints, of 0.x and 1.x."""

import hashlib
import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from skewbox.model.card import ModelCard, write_card
from skewbox.model.data.dota import DOTA_CLASSES
from skewbox.model.errors import ModelError
from skewbox.model.importers.files import read_checkpoint
from skewbox.model.importers.mmrotate_config import PRESET, Conventions, read_conventions
from skewbox.model.importers.shared import Choices
from skewbox.model.network.detector import Detector
from skewbox.model.weights import save_weights

Weights = dict[str, Tensor]

_RENAMES = {
    r"backbone\.conv1": "backbone.stem.0",
    r"backbone\.bn1": "backbone.stem.1",
    **{rf"backbone\.layer{i + 1}": f"backbone.stages.{i}" for i in range(4)},
    r"neck\.lateral_convs\.(\d)\.conv": r"pyramid.laterals.\1.0",
    r"neck\.fpn_convs\.(\d)\.conv": r"pyramid.outputs.\1.0",
    r"rpn_head\.rpn_conv": "proposal_head.predictors.0.hidden.0",
    r"roi_head\.bbox_head\.shared_fcs\.0": "box_head.first",
    r"roi_head\.bbox_head\.shared_fcs\.1": "box_head.second",
    r"roi_head\.bbox_head\.fc_cls": "box_head.classify",
    r"roi_head\.bbox_head\.fc_reg": "box_head.refine",
}
_LOGITS, _DELTAS = "rpn_head.rpn_cls", "rpn_head.rpn_reg"
_CLASSIFY, _REFINE = "roi_head.bbox_head.fc_cls", "roi_head.bbox_head.fc_reg"
_PREDICTOR = "proposal_head.predictors.0.output"
# MMRotate's own DOTA checkpoint, whose name ends with the start of its SHA-256.
_PUBLISHED_DIGEST = "6d2b2ce0"
_PUBLISHED_LICENCE = "for academic and non-commercial use only, like its training data, DOTA"

_log = logging.getLogger(__name__)


def import_mmrotate(source: Path, folder: Path, choices: Choices) -> Detector:
    """Writes the card and the weights. The graphs remain to be exported."""
    weights, meta = _weights_and_meta(read_checkpoint(source))
    with source.open("rb") as file:
        published = hashlib.file_digest(file, "sha256").hexdigest().startswith(_PUBLISHED_DIGEST)
    text = meta.get("cfg") or meta.get("config")
    try:
        _check_heads(weights)
        # The published one defines the defaults, but is older than the settings' present names.
        conventions = read_conventions(text) if text and not published else Conventions()
        count = len(weights[f"{_CLASSIFY}.bias"]) - 1
        detector = Detector(config=conventions.detector, class_count=count).eval()
        _check_shapes(weights, detector)
    except ModelError as error:
        raise ModelError(f"{source} {error}") from None
    if not (text or published):
        _log.warning("The checkpoint stores no config, so MMRotate's le90 defaults are assumed.")
    classes = choices.classes or _class_names(meta, count)
    card = ModelCard(
        **choices.card_fields(source, count, classes, _PUBLISHED_LICENCE if published else None),
        preset=PRESET,
        detector=conventions.detector,
        training_data=f"{'DOTA-v1.0' if published else 'not stated'}; imported from {source.name}",
    )
    detector.load_state_dict(_convert(weights, conventions), strict=False)
    save_weights(detector, folder)
    write_card(card, folder)
    return detector


def _weights_and_meta(content: Any) -> tuple[Weights, dict[str, Any]]:
    content = content if isinstance(content, dict) else {}
    state, meta = content.get("state_dict", content), content.get("meta")
    weights = {
        str(name).removeprefix("module."): value.detach().float()
        for name, value in (state.items() if isinstance(state, dict) else ())
        if isinstance(value, Tensor) and not re.search("num_batches|^ema_|preprocessor", str(name))
    }
    return weights, meta if isinstance(meta, dict) else {}


def _class_names(meta: dict[str, Any], count: int) -> Sequence[str] | None:
    stored = meta | dict(meta.get("dataset_meta") or {})
    names = stored.get("classes") or stored.get("CLASSES")
    if not names:
        if count == len(DOTA_CLASSES):
            _log.warning("The checkpoint names no classes, so DOTA's 15 are assumed.")
            return DOTA_CLASSES
        return None
    names = [names] if isinstance(names, str) else list(map(str, names))
    # A config's num_classes is often left at DOTA's 15, and the spare outputs never fire.
    return [*names, *(f"unused-{index}" for index in range(len(names), count))]


def _check_heads(weights: Weights) -> None:
    for layer in (_LOGITS, _DELTAS, _CLASSIFY, _REFINE):
        for name in (f"{layer}.weight", f"{layer}.bias"):
            if name not in weights:
                raise ModelError(f"is not an MMRotate Oriented R-CNN: it has no {name}")
    if len(weights[f"{_DELTAS}.bias"]) != 6 * len(weights[f"{_LOGITS}.bias"]):
        raise ModelError("is not an Oriented R-CNN: its proposals are not midpoint offsets")
    if len(weights[f"{_REFINE}.bias"]) != 5:
        raise ModelError(
            "refines a box for each class, and only reg_class_agnostic = True can be imported"
        )


def _check_shapes(weights: Weights, detector: Detector) -> None:
    state, anchors = detector.state_dict(), len(detector.config.anchor_ratios)
    wanted = {name: list(value.shape) for name, value in state.items() if "num_batches" not in name}
    for part in ("weight", "bias"):
        _, *rest = wanted.pop(f"{_PREDICTOR}.{part}")
        wanted |= {f"{_LOGITS}.{part}": [anchors, *rest], f"{_DELTAS}.{part}": [6 * anchors, *rest]}
    for name, value in weights.items():
        if (shape := wanted.pop(_renamed(name), None)) != list(value.shape):
            fault = f"{list(value.shape)} for {shape}" if shape else "no place in that network"
            raise ModelError(f"is not an Oriented R-CNN R50: {name} has {fault}")
        if not value.isfinite().all():
            raise ModelError(f"has NaN or infinity in {name}; import an earlier epoch")
    if wanted:
        raise ModelError(f"is not an Oriented R-CNN R50: it has nothing for {min(wanted)}")


def _renamed(name: str) -> str:
    for theirs, ours in _RENAMES.items():
        name = re.sub(rf"^{theirs}(?=\.)", ours, name)
    return name


def _convert(theirs: Weights, conventions: Conventions) -> Weights:
    theirs = dict(theirs)
    for layer, changes in zip((_DELTAS, _REFINE), conventions.delta_changes, strict=True):
        weight, bias = theirs[f"{layer}.weight"], theirs[f"{layer}.bias"]
        gain, offset = torch.tensor(changes).repeat(len(bias) // len(changes), 1).T
        theirs[f"{layer}.weight"] = (weight.flatten(1) * gain[:, None]).view_as(weight)
        theirs[f"{layer}.bias"] = bias * gain + offset
    ours = {_renamed(name): value for name, value in theirs.items()}
    if conventions.blue_first:
        ours["backbone.stem.0.weight"] = ours["backbone.stem.0.weight"].flip(1)
    for part in ("weight", "bias"):
        # One layer gives each anchor's logit, then its deltas.
        logits, deltas = ours.pop(f"{_LOGITS}.{part}"), ours.pop(f"{_DELTAS}.{part}")
        by_anchor = torch.cat([logits[:, None], deltas.unflatten(0, (-1, 6))], dim=1)
        ours[f"{_PREDICTOR}.{part}"] = by_anchor.flatten(0, 1)
    # They flatten an RoI channel first, and we channel last.
    first = ours["box_head.first.weight"].unflatten(1, (conventions.detector.channels, -1))
    ours["box_head.first.weight"] = first.transpose(1, 2).flatten(1)
    return ours
