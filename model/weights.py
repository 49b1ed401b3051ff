"""A detector's weights, stored as safetensors in its model folder."""

from collections.abc import Sequence
from pathlib import Path

import safetensors.torch
from safetensors import SafetensorError

from skewbox.model.card import WEIGHTS_FILE, model_file, read_card
from skewbox.model.data.labels import match_classes
from skewbox.model.errors import ModelError
from skewbox.model.files import replacing
from skewbox.model.network.detector import Detector

_ADDED_CLASS_LOG_ODDS = 4.0


def save_weights(detector: Detector, folder: Path) -> None:
    tensors = {name: value.cpu().contiguous() for name, value in detector.state_dict().items()}
    with replacing(folder / WEIGHTS_FILE) as path:
        path.write_bytes(safetensors.torch.save(tensors))


def load_detector(folder: Path) -> Detector:
    card = read_card(folder)
    detector = Detector(config=card.detector, class_count=len(card.classes))
    path = model_file(folder, WEIGHTS_FILE)
    try:
        detector.load_state_dict(safetensors.torch.load_file(path))
    except (SafetensorError, RuntimeError) as error:
        reason = " ".join(str(error).split())[:200]
        raise ModelError(f"{path} is damaged or does not fit its card: {reason}") from None
    return detector.eval()


def copy_weights(
    source: Detector, source_classes: Sequence[str], target: Detector, target_classes: Sequence[str]
) -> None:
    """Copies every weight that both detectors have. Classes are matched by name."""
    if source.config.backbone != target.config.backbone:
        raise ModelError(
            f"the initial model's backbone is {source.config.backbone}, not "
            f"{target.config.backbone}; choose a preset with the same one"
        )
    weights, own = source.state_dict(), target.state_dict()
    known = match_classes(target_classes, source_classes)
    rows = {i: known[name] for i, name in enumerate(target_classes) if name in known} | {-1: -1}
    for name in ("box_head.classify.weight", "box_head.classify.bias"):
        if (values := weights.pop(name)).shape[1:] == own[name].shape[1:]:
            if len(rows) > len(source_classes):
                # An added class starts as a small share of the background, so the others stay.
                own[name][:] = values[-1] - (_ADDED_CLASS_LOG_ODDS if values.ndim == 1 else 0)
            own[name][list(rows)] = values[list(rows.values())]
    shared = {name: w for name, w in weights.items() if name in own and own[name].shape == w.shape}
    target.load_state_dict(shared, strict=False)
