"""The `skewbox` command. Each command imports its libraries when it runs, so that help is quick."""

import logging
import sys
from typing import Annotated, NoReturn

import typer

from skewbox.model.errors import SkewboxError
from skewbox.model.host import EXTRAS, how_to_install
from skewbox.service.cli import detect, evaluate, models, serve, train

_log = logging.getLogger("skewbox")

app = typer.Typer(
    help="""Finds ships, aircraft and more in satellite scenes, as oriented boxes in GeoJSON.

    \b
    Examples:
      skewbox detect scene.tif -o objects.geojson --preview objects.jpg
      skewbox serve            # then open http://localhost:8000
      skewbox detect --help    # each command has examples of its own
    """,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"skewbox {version('skewbox')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


app.command("serve")(serve.serve)
app.command("detect")(detect.command)
app.command("train")(train.command)
app.command("eval")(evaluate.command)
app.command("import")(models.import_weights)
app.command("export")(models.export)
app.command("check")(models.check)
app.command("worker")(serve.worker)


def main() -> None:
    _log.setLevel(logging.INFO)
    _log.addHandler(logging.StreamHandler())
    try:
        app()
    except (SkewboxError, OSError) as error:
        _fail(str(error))
    except ModuleNotFoundError as error:
        module = (error.name or "").partition(".")[0]
        for extra, modules in EXTRAS.items():
            if module in modules:
                _fail(f"this needs {module}; {how_to_install(extra)}")
        raise


def _fail(reason: str) -> NoReturn:
    """Exits with a message through the log, since a server's is JSON."""
    _log.critical("skewbox: %s", reason)
    sys.exit(1)
