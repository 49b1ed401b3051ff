"""Model folders with random weights."""

import torch

from skewbox.model.config import PRESETS
from skewbox.model.modeling.detector import OrientedRcnn
from skewbox.model.store.card import BUNDLED_MODEL, read_card, write_card
from skewbox.model.store.weights import save_weights


def random_model(folder, preset, *, exported=False, **changes):
    """Parts that start at zero or one are randomised too, so that every part affects the result."""
    config = PRESETS[preset].model_copy(update=changes)
    torch.manual_seed(0)
    detector = OrientedRcnn(config=config, class_count=15).eval()
    for name, parameter in detector.named_parameters():
        if name.endswith(("gain", "filter")):
            torch.nn.init.normal_(parameter, std=0.5)
        elif name.endswith(("output.weight", "refine.weight", "classify.weight")):
            torch.nn.init.normal_(parameter, std=2 / parameter.shape[1] ** 0.5)
        elif name.endswith(("bn2.weight", "bn3.weight")):
            torch.nn.init.constant_(parameter, 0.5)
    folder.mkdir(exist_ok=True)
    save_weights(detector, folder)
    card = {
        "name": preset,
        "preset": preset,
        "detector": config,
        "accuracy": None,
        "fp16_accuracy": None,
    }
    write_card(read_card(BUNDLED_MODEL).model_copy(update=card), folder)
    if exported:
        from skewbox.export.onnx.export import export_onnx

        export_onnx(detector, folder)
    return folder
