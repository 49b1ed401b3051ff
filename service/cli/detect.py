"""`skewbox detect`."""

from collections import Counter
from pathlib import Path
from typing import Annotated, Any

from rich import box
from rich.table import Column, Table
from rich.text import Text
from typer import Argument, Exit, Option

from skewbox.service.cli.shared import (
    Backend,
    Model,
    Precision,
    chosen_runtime,
    loading_for_good,
    messages,
    progress_bar,
)
from skewbox.service.core.errors import OptionError
from skewbox.service.inference.options import DetectOptions
from skewbox.service.writers import FORMATS, check_format


def _option(name: str) -> Any:
    return Option(f"--{name.replace('_', '-')}", help=DetectOptions.model_fields[name].description)


def command(
    images: Annotated[list[str], Argument(help="Files, folders, globs or URLs")],
    output: Annotated[
        str | None,
        Option("--output", "-o", help="A file such as ships.gpkg, or a folder for a file an image"),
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
    bbox: Annotated[str | None, _option("bbox")] = None,
    aoi: Annotated[Path | None, Option(help="A GeoJSON file of polygons to search")] = None,
    height: Annotated[float | None, _option("height")] = None,
    crs: Annotated[str | None, _option("crs")] = None,
    output_format: Annotated[
        str | None,
        Option("--format", help=f"{', '.join(FORMATS)}. Default: by -o's suffix, or geojson"),
    ] = None,
    mosaic: Annotated[
        bool, Option("--mosaic", help="The images are parts of one picture: count each object once")
    ] = False,
    preview: Annotated[
        Path | None, Option(help="Also draw one image with its boxes, as .jpg, .png or .webp")
    ] = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace outputs that were written or edited elsewhere")
    ] = False,
) -> None:
    """Find the objects in images, without a server.

    With -o FOLDER, a second run skips the images that are already done.

    \b
    Examples:
      skewbox detect scene.tif --classes ship -o ships.geojson --preview ships.jpg
      skewbox detect https://example.com/cog.tif --bbox 4.0,51.9,4.1,52.0 -o port.gpkg
      skewbox detect scenes/ -o results/ --format csv
      skewbox detect 's3://bucket/tiles/*.tif' --mosaic -o city.parquet
    """
    with loading_for_good():
        from skewbox.model.store.card import model_digest
        from skewbox.service.batch.inputs import expand
        from skewbox.service.batch.local import LocalBatch
        from skewbox.service.batch.outputs import OutputFiles, choose_format, plan_outputs
        from skewbox.service.core.settings import Settings
        from skewbox.service.inference.batcher import Batcher
        from skewbox.service.inference.plan import check_options
        from skewbox.service.io.gdal import limit_block_cache
        from skewbox.service.io.sources import operator_source

    options = DetectOptions.parse(
        min_score=min_score,
        classes=classes,
        bands=bands,
        rescale=rescale,
        gsd=gsd,
        scale=scale,
        bbox=bbox,
        aoi=aoi and aoi.read_text("utf-8-sig", errors="replace"),
        height=height,
        crs=crs,
        format=choose_format(output, output_format),
    )
    if not all(images):
        raise OptionError("an image's name is empty")
    limit_block_cache()
    found = expand(images, operator_source, None)
    outputs = plan_outputs(found, output, options.format, mosaic=mosaic, preview=preview)
    settings = Settings.load(model=model and [model])
    files = OutputFiles(outputs, settings.data_dir, overwrite=overwrite)
    runtime = chosen_runtime(model, backend, precision)
    check_options(options, runtime.card)
    check_format(options.format, options.crs)
    recipe = None
    if outputs.folder and not (mosaic or preview):
        recipe = model_digest(settings.models[0]), runtime.precision, options.model_dump_json()
    with Batcher(runtime) as batcher, progress_bar() as show:
        batch = LocalBatch(
            batcher, options, outputs, files, recipe=recipe, mosaic=mosaic, tell=messages.print
        )
        batch.run(found, show)
    if batch.summary.failed < batch.summary.total:
        _print_totals(batch.summary.counts, batch.outcomes)
    raise Exit(int(batch.summary.failed > 0))


def _print_totals(counts: dict[str, int], outcomes: Counter[str]) -> None:
    table = Table("Class", Column("Objects", justify="right"), box=box.SIMPLE_HEAD, show_edge=False)
    for name, count in Counter(counts).most_common():
        table.add_row(Text(name), f"{count:,}")
    messages.print(table if counts else "Nothing found")
    if outcomes.total() > 1 or outcomes["skipped as done"]:
        messages.print("Images: " + ", ".join(f"{n:,} {how}" for how, n in outcomes.items()))
