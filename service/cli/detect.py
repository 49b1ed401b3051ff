"""`skewbox detect`."""

import sys
from collections import Counter
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from skewbox.model.errors import SkewboxError
from skewbox.model.files import replacing
from skewbox.service.cli.shared import (
    Backend,
    Model,
    Precision,
    chosen_runtime,
    messages,
    progress_bar,
)
from skewbox.service.scene.errors import OptionError
from skewbox.service.scene.options import DetectOptions

if TYPE_CHECKING:
    from skewbox.service.scene.pipeline import Answer

_SUFFIXES = (".geojson", ".json")


def _option(name: str) -> Any:
    return Option(f"--{name.replace('_', '-')}", help=DetectOptions.model_fields[name].description)


def command(
    images: Annotated[list[Path], Argument(help="Image files")],
    output: Annotated[
        str | None,
        Option("--output", "-o", help="A .geojson file, or a folder for one such file an image"),
    ] = None,
    model: Model = None,
    backend: Backend = None,
    precision: Precision = None,
    min_score: Annotated[float | None, _option("min_score")] = None,
    classes: Annotated[str | None, _option("classes")] = None,
    bands: Annotated[str | None, _option("bands")] = None,
    rescale: Annotated[str | None, _option("rescale")] = None,
    gsd: Annotated[float | None, _option("gsd")] = None,
    scale: Annotated[float | None, _option("scale")] = None,
    crs: Annotated[str | None, _option("crs")] = None,
    output_format: Annotated[str, _option("format")] = "geojson",
) -> None:
    """Find the objects in images, without a server.

    Example: skewbox detect scene.tif --classes ship -o ships.geojson
    """
    from skewbox.service.scene.batcher import Batcher
    from skewbox.service.scene.pipeline import check_options, detect
    from skewbox.service.scene.raster import Source

    options = DetectOptions.parse(
        min_score=min_score,
        classes=classes,
        bands=bands,
        rescale=rescale,
        gsd=gsd,
        scale=scale,
        crs=crs,
        format=output_format,
    )
    targets = _targets(images, output)
    runtime = chosen_runtime(model, backend, precision)
    check_options(options, runtime.card)
    failed = False
    with Batcher(runtime) as batcher:
        for image, target in zip(images, targets, strict=True):
            try:
                with progress_bar() as show:
                    answer = detect(
                        Source(image, str(image)), batcher, options, partial(show, image.name)
                    )
            except SkewboxError as error:
                messages.print(f"skewbox: {error}")
                failed = True
            else:
                _write(answer, target)
                _summarise(answer, image)
    raise Exit(int(failed))


def _targets(images: list[Path], output: str | None) -> list[Path | None]:
    """Where each image's answer goes. None is standard output."""
    if output is None or (output.lower().endswith(_SUFFIXES) and not Path(output).is_dir()):
        if len(images) > 1:
            raise OptionError("several images need a folder for their answers: add -o FOLDER")
        return [None if output is None else Path(output)]
    folder = Path(output)
    if folder.suffix and not folder.is_dir() and not output.endswith("/"):
        raise OptionError(f"-o {output}: name a .geojson file, or end a folder's name with /")
    names = [f"{image.stem}.geojson" for image in images]
    name, count = Counter(map(str.casefold, names)).most_common(1)[0]
    if count > 1:
        raise OptionError(
            f"{count} images would be written to {folder / name}; run them separately"
        )
    return [folder / name for name in names]


def _write(answer: "Answer", target: Path | None) -> None:
    from skewbox.service.scene.geojson import write_geojson

    if target is None:
        sys.stdout.buffer.writelines(write_geojson(answer))
        sys.stdout.flush()
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    with replacing(target) as path, path.open("wb") as file:
        file.writelines(write_geojson(answer))


def _summarise(answer: "Answer", image: Path) -> None:
    metadata = answer.metadata
    counts = ", ".join(f"{count} {name}" for name, count in metadata.counts.items())
    messages.print(f"{image}: {counts or 'nothing found'}")
    for warning in metadata.warnings:
        messages.print(f"{image}: warning: {warning}")
