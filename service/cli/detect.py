"""`skewbox detect`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from skewbox.service.cli.shared import Backend, Model, Precision, chosen_runtime, loading_for_good
from skewbox.service.scene.errors import OptionError
from skewbox.service.scene.formats import FORMATS
from skewbox.service.scene.options import DetectOptions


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
        from skewbox.model.card import model_digest
        from skewbox.service.cli.batch import Batch
        from skewbox.service.cli.outputs import choose_format, plan_outputs
        from skewbox.service.cli.receipts import Receipts
        from skewbox.service.jobs.expansion import expand
        from skewbox.service.scene.batcher import Batcher
        from skewbox.service.scene.plan import check_options
        from skewbox.service.scene.sources.roots import operator_source
        from skewbox.service.settings import Settings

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
    found = expand(images, operator_source, None)
    outputs = plan_outputs(found, output, options.format, mosaic=mosaic, preview=preview)
    runtime = chosen_runtime(model, backend, precision)
    check_options(options, runtime.card)
    receipts = None
    if outputs.folder and not (mosaic or preview):
        settings = Settings.load(model=model and [model])
        recipe = model_digest(settings.models[0]), runtime.precision, options.model_dump_json()
        receipts = Receipts(settings.data_dir, outputs.folder, recipe)
    with Batcher(runtime) as batcher:
        succeeded = Batch(batcher, options, outputs, receipts, mosaic=mosaic).run(found)
    raise Exit(int(not succeeded))
