"""Imports MMRotate's Oriented R-CNN R50 checkpoints, of 0.x and 1.x, without running their code."""

import ast
import hashlib
import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from skewbox.model.config import PRESETS, DetectorConfig, InputScaling
from skewbox.model.data.samples import DOTA_CLASSES
from skewbox.model.errors import ModelError
from skewbox.model.modeling.detector import OrientedRcnn
from skewbox.model.store.card import ModelCard, write_card
from skewbox.model.store.importers import ImportOptions
from skewbox.model.store.importers.files import read_checkpoint
from skewbox.model.store.weights import save_weights

PRESET = "orcnn-r50"
_ANCHORS = "rpn_head.anchor_generator"
_EXTRACTOR, _HEAD = "roi_head.bbox_roi_extractor", "roi_head.bbox_head"
_CODERS = ("rpn_head.bbox_coder", f"{_HEAD}.bbox_coder")
_DEVIATIONS = ([1, 1, 1, 1, 0.5, 0.5], [0.1, 0.1, 0.2, 0.2, 0.1])

# Settings that change the boxes but not the weights' shapes, with the values that we reproduce.
# None stands for a setting that is left out.
_REQUIRED: dict[str, list[Any]] = {
    "backbone.style": ["pytorch", None],
    "backbone.strides": [[1, 2, 2, 2], None],
    "backbone.dilations": [[1, 1, 1, 1], None],
    "neck.num_outs": [5],
    "neck.act_cfg": [None],
    "neck.upsample_cfg.mode": ["nearest", None],
    f"{_ANCHORS}.strides": [[4, 8, 16, 32, 64]],
    f"{_ANCHORS}.center_offset": [0, None],
    f"{_ANCHORS}.centers": [None],
    f"{_ANCHORS}.base_sizes": [None],
    f"{_ANCHORS}.octave_base_scale": [None],
    f"{_EXTRACTOR}.featmap_strides": [[4, 8, 16, 32]],
    f"{_EXTRACTOR}.roi_layer.aligned": [True, None],
    f"{_HEAD}.bbox_coder.proj_xy": [True],
    f"{_HEAD}.bbox_coder.norm_factor": [None],
    f"{_HEAD}.loss_cls.use_sigmoid": [False, None],
}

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


@dataclass(frozen=True)
class Conventions:
    detector: DetectorConfig = PRESETS[PRESET]
    blue_first: bool = False
    # For proposals and then refinements: what takes each of its deltas to ours, as (gain, offset).
    delta_changes: tuple[list[tuple[float, float]], ...] = ([(1, 0)] * 6, [(1, 0)] * 5)


def read_conventions(text: str) -> Conventions:
    """Reads a 0.x or 1.x config. A ModelError's message continues a sentence about the file."""
    try:
        statements = (node for node in ast.parse(text).body if isinstance(node, ast.Assign))
        config = {ast.unparse(node.targets[0]): _value(node.value) for node in statements}
        return _conventions(config)
    except (SyntaxError, ValueError, TypeError, KeyError, RecursionError):
        raise ModelError("has a stored config that is not an Oriented R-CNN's") from None


def _conventions(config: dict[str, Any]) -> Conventions:
    model = config["model"]
    for coder in _CODERS:
        angles = _at(model, f"{coder}.angle_version") or _at(model, f"{coder}.angle_range") or "oc"
        # Before MMRotate's first release, le90 was called v3.
        _require(f"{coder}'s angle convention", angles, ["le90", "v3"])
    # Released mmcv takes a missing `clockwise` for False.
    clockwise = f"{_EXTRACTOR}.roi_layer.clockwise"
    _require(clockwise, _at(model, clockwise), [True, None] if angles == "v3" else [True])
    for path, allowed in _REQUIRED.items():
        _require(path, _at(model, path), allowed)
    scales, pooling = _at(model, f"{_ANCHORS}.scales"), _at(model, f"{_EXTRACTOR}.roi_layer")
    _require(f"{_ANCHORS}.scales", scales, [scales[:1]])
    samples = pooling.get("sample_num", pooling.get("sampling_ratio"))
    _require(f"{_EXTRACTOR}.roi_layer.sample_num", samples, [2, 1, 3, 4])

    scaling, blue_first = _input_scaling(config)
    nms = _at(model, "test_cfg.rcnn.nms") or {}
    detector = DetectorConfig.model_validate(
        {
            "input_scaling": scaling,
            "anchor_scale": scales[0],
            "anchor_ratios": _at(model, f"{_ANCHORS}.ratios"),
            "roi_samples": samples,
            "roi_finest_size": _at(model, f"{_EXTRACTOR}.finest_scale") or 56,
            "selection": {"max_iou": nms.get("iou_threshold", nms.get("iou_thr", 0.1))},
        }
    )
    changes = []
    for coder, ours in zip(_CODERS, _DEVIATIONS, strict=True):
        deviations = _at(model, f"{coder}.target_stds") or [1] * len(ours)
        means = _at(model, f"{coder}.target_means") or [0] * len(ours)
        changes.append([(d / o, m / o) for d, m, o in zip(deviations, means, ours, strict=True)])
    return Conventions(detector, blue_first, tuple(changes))


def _input_scaling(config: dict[str, Any]) -> tuple[InputScaling, bool]:
    """Reads the input's scaling.

    Both versions read images blue first, and give the statistics in the network's order.
    """
    if step := config["model"].get("data_preprocessor") or config.get("data_preprocessor"):
        swapped = step.get("bgr_to_rgb") or step.get("rgb_to_bgr")
    else:
        data = [_at(config, "data.train"), config.get("data")]
        step = next((s for s in _dictionaries(data) if s.get("type") == "Normalize"), None)
        step = step or config.get("img_norm_cfg") or {"to_rgb": False}
        swapped = step.get("to_rgb", True)
    order = 1 if swapped else -1
    mean, deviation = step.get("mean") or [0] * 3, step.get("std") or [1] * 3
    return InputScaling(mean=mean[::order], deviation=deviation[::order]), not swapped


def _require(setting: str, value: Any, allowed: list[Any]) -> None:
    if value not in allowed:
        raise ModelError(
            f"was trained with {setting} = {value!r}, and only {allowed[0]!r} can be imported"
        )


def _at(value: Any, path: str) -> Any:
    for key in path.split("."):
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _dictionaries(value: Any) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    for item in value if isinstance(value, list) else ():
        yield from _dictionaries(item)


def _value(node: ast.expr) -> Any:
    """Tuples become lists, and anything but a literal stays as its text."""
    if isinstance(node, ast.Call) and ast.unparse(node.func) == "dict" and not node.args:
        return {keyword.arg: _value(keyword.value) for keyword in node.keywords}
    if isinstance(node, ast.List | ast.Tuple):
        return [_value(item) for item in node.elts]
    try:
        return ast.literal_eval(node)
    except ValueError:
        return ast.unparse(node)


def import_mmrotate(source: Path, folder: Path, choices: ImportOptions) -> OrientedRcnn:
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
        detector = OrientedRcnn(config=conventions.detector, class_count=count).eval()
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


def _check_shapes(weights: Weights, detector: OrientedRcnn) -> None:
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
