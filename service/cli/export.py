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
        Path | None, Argument(help="A model folder. Default: the bundled model")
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


def _export_onnx(model: Path | None, output: Path | None, precision: str) -> None:
    from skewbox.export.backends import choose_precision
    from skewbox.export.onnx_export import export_onnx
    from skewbox.model.card import BUNDLED_MODEL, CARD_FILE, WEIGHTS_FILE, read_card
    from skewbox.model.weights import load_detector

    source, target = model or BUNDLED_MODEL, output or model
    if target is None:
        raise OptionError("the bundled model is already exported; add -o FOLDER for a copy")
    chosen = choose_precision(precision, "onnxruntime", read_card(source))
    detector = load_detector(source)
    if target.resolve() != source.resolve():
        weights = target / WEIGHTS_FILE
        if weights.exists() and not filecmp.cmp(weights, source / WEIGHTS_FILE, shallow=False):
            raise OptionError(f"{target} already holds another model; choose another -o")
        target.mkdir(parents=True, exist_ok=True)
        for name in (WEIGHTS_FILE, CARD_FILE):
            shutil.copyfile(source / name, target / name)
    # A folder needs its float32 graphs to be served.
    export_onnx(detector, target)
    if chosen != "fp32":
        export_onnx(detector, target, chosen)
    messages.print(f"Exported to {target}")
