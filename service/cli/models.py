"""`skewbox import`, `skewbox export` and `skewbox check`."""

import filecmp
import math
import shlex
import shutil
from functools import partial
from pathlib import Path
from typing import Annotated

from rich.table import Table
from typer import Argument, Exit, Option

from skewbox.model.errors import ModelError
from skewbox.service.cli.shared import Precision, chosen_runtime, messages, progress_bar, results
from skewbox.service.core.errors import OptionError


def import_weights(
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
    from skewbox.model.store.card import read_card
    from skewbox.model.store.importers import ImportOptions, new_folder
    from skewbox.model.store.importers.files import recognise

    if gsd is not None and not 0 < gsd < math.inf:
        raise OptionError("--gsd must be a positive number of metres")
    names = [name.strip() for name in classes.split(",")] if classes else None
    choices = ImportOptions(name=output.resolve().name, gsd=gsd, classes=names, licence=licence)
    kind = recognise(checkpoint)
    if data is not None and kind == "onnx":
        raise OptionError("a YOLO graph has no int8 form; for its scores, use 'skewbox eval'")
    with new_folder(output) as folder:
        if kind == "onnx":
            from skewbox.model.store.importers.yolo import import_yolo

            import_yolo(checkpoint, folder, choices)
        else:
            from skewbox.export.onnx.export import export_onnx
            from skewbox.model.store.importers.mmrotate import import_mmrotate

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
    from skewbox.service.workflows.calibrate import fit_and_score

    messages.print("Fitting the int8 scales")
    with progress_bar() as show:
        card = fit_and_score(folder, data, partial(show, "Scoring"))
    for accuracy in filter(None, (card.accuracy, card.int8_accuracy)):
        messages.print(f"mAP50 in {accuracy.precision}: {accuracy.map50:.2f}")


def export(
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
    from skewbox.export.selection import parse_precision
    from skewbox.model.store.card import (
        INT8_TRUNK_FILE,
        WEIGHTS_FILE,
        YOLO_FILE,
        read_card,
    )
    from skewbox.model.store.hub import find_model, is_own_folder

    if output is None and not is_own_folder(model):
        name = model or "the bundled model"
        raise OptionError(f"{name} is already exported; add -o FOLDER for a copy")
    source = find_model(model)
    target, card = output or source, read_card(source)
    chosen = "fp32" if precision == "auto" else parse_precision(precision)
    has_int8 = (source / INT8_TRUNK_FILE).exists()
    if (chosen == "int8") != (data is not None) and not (has_int8 and data is None):
        raise OptionError("int8 is fitted to sample images: give both --precision int8 and --data")
    if card.yolo and chosen == "fp32":
        _copy(source, target, YOLO_FILE)
        messages.print(f"{card.name} is ONNX already: {target / YOLO_FILE}")
        return

    from skewbox.export.onnx.export import export_onnx
    from skewbox.model.store.weights import load_detector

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
    from skewbox.export.runtimes.onnx import check_graph

    try:
        check_graph(int8_trunk)
    except ModelError:
        int8_trunk.unlink()
        messages.print(f"Removed the damaged {int8_trunk}; --precision int8 --data fits another")


def _calibrate(folder: Path, data: Path) -> None:
    from skewbox.model.data.options import DatasetOptions
    from skewbox.service.datasets.dataset import TRAINING_SPLITS, Dataset
    from skewbox.service.workflows.calibrate import calibrate

    messages.print("Fitting the int8 scales")
    dataset = Dataset(data, DatasetOptions())
    calibrate(folder, [dataset.read(dataset.find_split(None, TRAINING_SPLITS))])
    command = f"skewbox eval --model {shlex.quote(str(folder))} --data DIR --precision int8"
    messages.print(f"To have it chosen by default, run: {command} --record")


def _copy(source: Path, target: Path, weights: str) -> None:
    from skewbox.model.store.card import CARD_FILE, INT8_TRUNK_FILE, files_of, model_file

    own, theirs = model_file(source, weights), target / weights
    if target.resolve() == source.resolve():
        return
    if files_of(target) and not (theirs.exists() and filecmp.cmp(own, theirs, shallow=False)):
        raise OptionError(f"{target} already holds another model; choose another -o")
    target.mkdir(parents=True, exist_ok=True)
    int8_trunk = [path.name for path in source.glob(INT8_TRUNK_FILE)]
    for name in (weights, *int8_trunk, CARD_FILE):
        shutil.copyfile(source / name, target / name)


def check(
    model: Annotated[
        str | None, Argument(help="A model folder, or hf://owner/name. Default: the bundled model")
    ] = None,
) -> None:
    """Check and time every installed backend.

    Each is compared with the float32 reference. The exit status is 1 if any fails.

    \b
    Examples:
      skewbox check
      skewbox check my-model
    """
    from skewbox.export.backends import BACKENDS, specs_for
    from skewbox.export.hardware import gpu_identity
    from skewbox.export.validation import validate_backend
    from skewbox.model.store.card import INT8_TRUNK_FILE, read_card
    from skewbox.service.core.settings import Settings

    settings = Settings.load(model=model and [model])
    folder = settings.models[0]
    card = read_card(folder)
    messages.print(f"GPU: {gpu_identity() or 'none'}")
    table = Table("Backend", "Result", "Pyramid", "Head", "Tiles/s", box=None, pad_edge=False)
    failed = False
    for backend, offer in BACKENDS.items():
        # Half precision is very slow on a CPU.
        precisions = [p for p in offer.precisions if p != "fp16" or offer.on_gpu]
        specs = [c for precision in precisions for c in specs_for(backend, precision)]
        if blocked_reason := specs[0].blocked_reason(card):
            table.add_row(backend, f"skipped: {blocked_reason}")
            continue
        for spec in specs:
            if spec.precision == "int8":
                if not (folder / INT8_TRUNK_FILE).exists():
                    continue
                if blocked_reason := spec.blocked_reason(card):
                    table.add_row(str(spec), f"skipped: {blocked_reason}")
                    continue
            engines = spec.cache_folder(settings.engine_cache, folder)
            messages.print(f"Checking {spec}")
            validation = validate_backend(spec, folder, engines)
            if validation.differences is None:
                table.add_row(str(spec), f"FAILED: {validation.failure}")
                failed = True
            else:
                found = validation.differences.pyramid, validation.differences.head
                gaps = ("" if gap is None else f"{gap:.1e}" for gap in found)
                table.add_row(str(spec), "passed", *gaps, f"{validation.tiles_per_second:,.1f}")
    results.print(table)
    raise Exit(int(failed))
