"""A detector's weights, stored as safetensors in its model folder."""

from collections.abc import Sequence
from pathlib import Path

import safetensors.torch
from safetensors import SafetensorError

from skewbox.model.data.samples import match_classes
from skewbox.model.errors import ModelError
from skewbox.model.files import replacing
from skewbox.model.modeling.detector import OrientedRcnn
from skewbox.model.store.card import WEIGHTS_FILE, model_file, read_card


def save_weights(detector: OrientedRcnn, folder: Path) -> None:
    tensors = {name: value.cpu().contiguous() for name, value in detector.state_dict().items()}
    with replacing(folder / WEIGHTS_FILE) as path:
        path.write_bytes(safetensors.torch.save(tensors))


def load_detector(folder: Path) -> OrientedRcnn:
    card = read_card(folder)
    detector = OrientedRcnn(config=card.network, class_count=len(card.classes))
    path = model_file(folder, WEIGHTS_FILE)
    try:
        detector.load_state_dict(safetensors.torch.load_file(path))
    except (SafetensorError, RuntimeError) as error:
        reason = " ".join(str(error).split())[:200]
        raise ModelError(f"{path} is damaged or does not fit its card: {reason}") from None
    return detector.eval()


def copy_weights(
    source: OrientedRcnn,
    source_classes: Sequence[str],
    target: OrientedRcnn,
    target_classes: Sequence[str],
) -> None:
    """Copies every weight that both detectors have. Classes are matched by name.

    Added heads that `source` lacks start from its first ones.
    """
    if source.config.backbone != target.config.backbone:
        raise ModelError(
            f"the initial model's backbone is {source.config.backbone}, not "
            f"{target.config.backbone}; choose a preset with the same one"
        )
    first = source_classes[: source.config.first_head_classes]
    _copy(source, first, target, target_classes[: target.config.first_head_classes])
    for place, labels in enumerate(target.config.added_heads, start=1):
        if place > len(source.added):
            _copy(source, first, target.with_heads(place), [target_classes[i] for i in labels])


def _copy(
    source: OrientedRcnn,
    source_classes: Sequence[str],
    target: OrientedRcnn,
    classes: Sequence[str],
) -> None:
    weights, own = source.state_dict(), target.state_dict()
    known = match_classes(classes, source_classes)
    rows = {i: known[name] for i, name in enumerate(classes) if name in known} | {-1: -1}
    for name in ("box_head.classify.weight", "box_head.classify.bias"):
        if (values := weights.pop(name)).shape[1:] == own[name].shape[1:]:
            own[name][list(rows)] = values[list(rows.values())]
    shared = {name: w for name, w in weights.items() if name in own and own[name].shape == w.shape}
    target.load_state_dict(shared, strict=False)
