"""`skewbox export`."""

import filecmp
import shlex
import shutil
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from skewbox.model.errors import ModelError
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
    data: Annotated[
        Path | None, Option(help="For int8: labelled images to fit its scales to, as for train")
    ] = None,
) -> None:
    """Write a model's ONNX graphs, or build its TensorRT engines.

    It needs the train extra, or for TensorRT the tensorrt extra.

    \b
    Examples:
      skewbox export -o my-copy
      skewbox export my-model --precision int8 --data my-data
      skewbox export --format tensorrt --precision fp16
    """
    if output_format == "tensorrt":
        runtime = chosen_runtime(model, "tensorrt", precision, data_dir=output)
        messages.print(f"The {runtime.precision} engines are built, checked and cached.")
    elif output_format == "onnx":
        _export_onnx(model, output, precision or "auto", data)
    else:
        raise OptionError(f"format {output_format} is not available; use onnx or tensorrt")


def _export_onnx(model: str | None, output: Path | None, precision: str, data: Path | None) -> None:
    from skewbox.export.backends import parse_precision
    from skewbox.model.card import (
        INT8_TRUNK_FILE,
        WEIGHTS_FILE,
        YOLO_FILE,
        YoloCard,
        read_card,
    )
    from skewbox.model.hub import find_model, is_own_folder

    if output is None and not is_own_folder(model):
        name = model or "the bundled model"
        raise OptionError(f"{name} is already exported; add -o FOLDER for a copy")
    source = find_model(model)
    target, card = output or source, read_card(source)
    chosen = "fp32" if precision == "auto" else parse_precision(precision)
    has_int8 = (source / INT8_TRUNK_FILE).exists()
    if (chosen == "int8") != (data is not None) and not (has_int8 and data is None):
        raise OptionError("int8 is fitted to sample images: give both --precision int8 and --data")
    if isinstance(card, YoloCard) and chosen == "fp32":
        _copy(source, target, YOLO_FILE)
        messages.print(f"{card.name} is ONNX already: {target / YOLO_FILE}")
        return

    from skewbox.export.onnx_export import export_onnx
    from skewbox.model.weights import load_detector

    detector = load_detector(source)
    _copy(source, target, WEIGHTS_FILE)
    messages.print(f"Exporting {card.name}")
    # A folder needs its float32 graphs to be served.
    export_onnx(detector, target)
    if chosen == "fp16":
        export_onnx(detector, target, chosen)
    if data is not None:
        _calibrate(target, data)
    elif has_int8:
        _drop_if_damaged(target / INT8_TRUNK_FILE)
    messages.print(f"Exported to {target}")


def _drop_if_damaged(int8_trunk: Path) -> None:
    from skewbox.export.runtimes.sessions import check_graph

    try:
        check_graph(int8_trunk)
    except ModelError:
        int8_trunk.unlink()
        messages.print(f"Removed the damaged {int8_trunk}; --precision int8 --data fits another")


def _calibrate(folder: Path, data: Path) -> None:
    from skewbox.model.data.reading import Reading
    from skewbox.service.learning.calibration import calibrate
    from skewbox.service.learning.datasets import TRAINING_SPLITS, Dataset

    messages.print("Fitting the int8 scales")
    dataset = Dataset(data, Reading())
    calibrate(folder, [dataset.read(dataset.find_split(None, TRAINING_SPLITS))])
    command = f"skewbox eval --model {shlex.quote(str(folder))} --data DIR --precision int8"
    messages.print(f"To have it chosen by default, run: {command} --record")


def _copy(source: Path, target: Path, weights: str) -> None:
    from skewbox.model.card import CARD_FILE, INT8_TRUNK_FILE, files_of, model_file

    own, theirs = model_file(source, weights), target / weights
    if target.resolve() == source.resolve():
        return
    if files_of(target) and not (theirs.exists() and filecmp.cmp(own, theirs, shallow=False)):
        raise OptionError(f"{target} already holds another model; choose another -o")
    target.mkdir(parents=True, exist_ok=True)
    int8_trunk = [path.name for path in source.glob(INT8_TRUNK_FILE)]
    for name in (weights, *int8_trunk, CARD_FILE):
        shutil.copyfile(source / name, target / name)
