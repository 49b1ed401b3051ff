"""`skewbox export`."""

import filecmp
import shutil
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from skewbox.service.cli.shared import Precision, messages
from skewbox.service.scene.errors import OptionError


def command(
    model: Annotated[
        Path | None, Argument(help="A model folder. Default: the bundled model")
    ] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", help="A new model folder. Default: the model's own")
    ] = None,
    output_format: Annotated[str, Option("--format", help="onnx")] = "onnx",
    precision: Precision = None,
) -> None:
    """Write a model's ONNX graphs from its weights.

    Example: skewbox export -o exported
    """
    from skewbox.export.onnx_export import export_onnx
    from skewbox.export.runtimes import check_precision
    from skewbox.model.card import BUNDLED_MODEL, CARD_FILE, WEIGHTS_FILE
    from skewbox.model.weights import load_detector

    if output_format != "onnx":
        raise OptionError(f"format {output_format} is not available; use onnx")
    check_precision(precision or "auto")
    source, target = model or BUNDLED_MODEL, output or model
    if target is None:
        raise OptionError("the bundled model is already exported; add -o FOLDER for a copy")
    detector = load_detector(source)
    if target.resolve() != source.resolve():
        weights = target / WEIGHTS_FILE
        if weights.exists() and not filecmp.cmp(weights, source / WEIGHTS_FILE, shallow=False):
            raise OptionError(f"{target} already holds another model; choose another -o")
        target.mkdir(parents=True, exist_ok=True)
        for name in (WEIGHTS_FILE, CARD_FILE):
            shutil.copyfile(source / name, target / name)
    export_onnx(detector, target)
    messages.print(f"Exported to {target}")
