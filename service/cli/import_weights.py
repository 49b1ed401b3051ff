"""`skewbox import`."""

import math
import shlex
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from skewbox.service.cli.shared import messages, progress_bar
from skewbox.service.scene.errors import OptionError


def command(
    checkpoint: Annotated[
        Path, Argument(help="MMRotate's Oriented R-CNN R50 (.pth), or a YOLO-OBB export (.onnx)")
    ],
    output: Annotated[Path, Option("--output", "-o", help="The model folder to make")],
    gsd: Annotated[
        float | None, Option(help="Metres a pixel of its training images; scenes are scaled to it")
    ] = None,
    classes: Annotated[
        str | None, Option(help="Comma-separated names, in order. Default: the file's own")
    ] = None,
    licence: Annotated[str | None, Option(help="The terms of the weights, for the card")] = None,
    data: Annotated[
        Path | None,
        Option(help="For .pth: labelled images, to fit and score int8, which is faster on a CPU"),
    ] = None,
) -> None:
    """Make a model folder from MMRotate's or Ultralytics' weights.

    A .pth file needs the train extra.

    \b
    Examples:
      skewbox import best.onnx -o ships --gsd 0.5
      skewbox import oriented_rcnn_r50.pth -o dota-r50 --data dota
    """
    from skewbox.model.card import read_card
    from skewbox.model.importers.files import recognise
    from skewbox.model.importers.shared import Choices, new_folder

    if gsd is not None and not 0 < gsd < math.inf:
        raise OptionError("--gsd must be a positive number of metres")
    names = [name.strip() for name in classes.split(",")] if classes else None
    choices = Choices(name=output.resolve().name, gsd=gsd, classes=names, licence=licence)
    kind = recognise(checkpoint)
    if data is not None and kind == "onnx":
        raise OptionError("a YOLO graph has no int8 form; for its scores, use 'skewbox eval'")
    with new_folder(output) as folder:
        if kind == "onnx":
            from skewbox.model.importers.yolo import import_yolo

            import_yolo(checkpoint, folder, choices)
        else:
            from skewbox.export.onnx_export import export_onnx
            from skewbox.model.importers.mmrotate import import_mmrotate

            export_onnx(import_mmrotate(checkpoint, folder, choices), folder)
        if data is not None:
            _add_int8(folder, data)
        card = read_card(folder)
    messages.print(f"Classes: {', '.join(card.classes)}\nLicence: {card.licence}")
    if gsd is None:
        messages.print("Without --gsd, scenes are searched at their own resolution.")
    if data is None and kind != "onnx":
        messages.print("Without --data, a CPU runs it in fp32, which is much slower than int8.")
    messages.print(f"Imported. Serve it with: skewbox serve --model {shlex.quote(str(output))}")


def _add_int8(folder: Path, data: Path) -> None:
    from skewbox.service.learning.calibration import fit_and_score

    messages.print("Fitting the int8 scales")
    with progress_bar() as show:
        card = fit_and_score(folder, data, partial(show, "Scoring"))
    for accuracy in filter(None, (card.accuracy, card.int8_accuracy)):
        messages.print(f"mAP50 in {accuracy.precision}: {accuracy.map50:.2f}")
