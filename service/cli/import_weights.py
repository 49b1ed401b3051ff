"""`skewbox import`."""

import math
import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from skewbox.service.cli.shared import messages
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
) -> None:
    """Make a model folder from MMRotate's or Ultralytics' weights.

    A .pth file needs the train extra.

    \b
    Examples:
      skewbox import best.onnx -o ships --gsd 0.5
      skewbox import oriented_rcnn_r50.pth -o dota-r50
    """
    from skewbox.model.card import read_card
    from skewbox.model.importers.files import recognise
    from skewbox.model.importers.shared import Choices, new_folder

    if gsd is not None and not 0 < gsd < math.inf:
        raise OptionError("--gsd must be a positive number of metres")
    names = [name.strip() for name in classes.split(",")] if classes else None
    choices = Choices(name=output.resolve().name, gsd=gsd, classes=names, licence=licence)
    kind = recognise(checkpoint)
    with new_folder(output) as folder:
        if kind == "onnx":
            from skewbox.model.importers.yolo import import_yolo

            import_yolo(checkpoint, folder, choices)
        else:
            from skewbox.export.onnx_export import export_onnx
            from skewbox.model.importers.mmrotate import import_mmrotate

            export_onnx(import_mmrotate(checkpoint, folder, choices), folder)
        card = read_card(folder)
    messages.print(f"Classes: {', '.join(card.classes)}\nLicence: {card.licence}")
    if gsd is None:
        messages.print("Without --gsd, scenes are searched at their own resolution.")
    messages.print(f"Imported. Serve it with: skewbox serve --model {shlex.quote(str(output))}")
