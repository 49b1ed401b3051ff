"""`skewbox export`."""

import filecmp
import shutil
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from skewbox.service.cli.shared import Precision, chosen_runtime, messages
from skewbox.service.scene.errors import OptionError


def command(
    model: Annotated[
        str | None, Argument(help="A model folder, or hf://owner/name. Default: the bundled model")
    ] = None,
    output: Annotated[
        Path | None,
        Option(
            "--output",
            "-o",
            help="For onnx, a new model folder. For tensorrt, the data folder to fill",
        ),
    ] = None,
    output_format: Annotated[str, Option("--format", help="onnx or tensorrt")] = "onnx",
    precision: Precision = None,
) -> None:
    """Write a model's ONNX graphs, or build its TensorRT engines ahead of time.

    Example: skewbox export --format tensorrt --precision fp16
    """
    if output_format == "tensorrt":
        runtime = chosen_runtime(model, "tensorrt", precision, data_dir=output)
        messages.print(f"The {runtime.precision} engines are built, checked and cached.")
    elif output_format == "onnx":
        _export_onnx(model, output, precision or "auto")
    else:
        raise OptionError(f"format {output_format} is not available; use onnx or tensorrt")


def _export_onnx(model: str | None, output: Path | None, precision: str) -> None:
    from skewbox.export.backends import choose_precision
    from skewbox.model.card import WEIGHTS_FILE, YOLO_FILE, YoloCard, read_card
    from skewbox.model.hub import find_model, is_own_folder

    if output is None and not is_own_folder(model):
        name = model or "the bundled model"
        raise OptionError(f"{name} is already exported; add -o FOLDER for a copy")
    source = find_model(model)
    target, card = output or source, read_card(source)
    chosen = choose_precision(precision, "onnxruntime", card)
    if isinstance(card, YoloCard) and chosen == "fp32":
        _copy(source, target, YOLO_FILE)
        messages.print(f"{card.name} is ONNX already: {target / YOLO_FILE}")
        return

    from skewbox.export.onnx_export import export_onnx
    from skewbox.model.weights import load_detector

    detector = load_detector(source)
    _copy(source, target, WEIGHTS_FILE)
    # A folder needs its float32 graphs to be served.
    export_onnx(detector, target)
    if chosen != "fp32":
        export_onnx(detector, target, chosen)
    messages.print(f"Exported to {target}")


def _copy(source: Path, target: Path, weights: str) -> None:
    from skewbox.model.card import CARD_FILE, files_of, model_file

    own, theirs = model_file(source, weights), target / weights
    if target.resolve() == source.resolve():
        return
    if files_of(target) and not (theirs.exists() and filecmp.cmp(own, theirs, shallow=False)):
        raise OptionError(f"{target} already holds another model; choose another -o")
    target.mkdir(parents=True, exist_ok=True)
    for name in (weights, CARD_FILE):
        shutil.copyfile(source / name, target / name)
