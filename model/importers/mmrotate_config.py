"""Reads the settings that MMRotate stores as Python text, without running it."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from skewbox.model.config import PRESETS, DetectorConfig, InputScaling
from skewbox.model.errors import ModelError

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
    f"{_EXTRACTOR}.roi_layer.clockwise": [True, None],
    f"{_EXTRACTOR}.roi_layer.aligned": [True, None],
    f"{_HEAD}.bbox_coder.proj_xy": [True],
    f"{_HEAD}.bbox_coder.norm_factor": [None],
    f"{_HEAD}.loss_cls.use_sigmoid": [False, None],
}


@dataclass(frozen=True)
class Conventions:
    detector: DetectorConfig = PRESETS[PRESET]
    blue_first: bool = False
    # For proposals and then refinements: what takes each of its deltas to ours, as (gain, offset).
    delta_changes: tuple[list[tuple[float, float]], ...] = ([(1, 0)] * 6, [(1, 0)] * 5)


def read_conventions(text: str) -> Conventions:
    """Of a 0.x or 1.x config. A ModelError's message continues a sentence about the file."""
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
    """Both versions read images blue first, and give the statistics in the network's order."""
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
