"""The `skewbox` command. Each command imports its libraries when it runs, so that help is quick."""

import logging
import sys

import typer

from skewbox.model.errors import SkewboxError
from skewbox.service.cli import (
    check,
    detect,
    evaluate,
    export,
    import_weights,
    serve,
    train,
    worker,
)

# By the module that is missing.
_EXTRAS = {
    **dict.fromkeys(["torch", "torchvision", "timm", "safetensors"], "train"),
    **dict.fromkeys(["onnx", "onnxscript", "cv2"], "train"),
    **dict.fromkeys(["dask", "distributed"], "cluster"),
}

app = typer.Typer(
    help="Finds ships, aircraft and more in satellite scenes, as oriented boxes in GeoJSON.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("serve")(serve.command)
app.command("detect")(detect.command)
app.command("train")(train.command)
app.command("eval")(evaluate.command)
app.command("import")(import_weights.command)
app.command("export")(export.command)
app.command("check")(check.command)
app.command("worker")(worker.command)


def main() -> None:
    log = logging.getLogger("skewbox")
    log.setLevel(logging.INFO)
    log.addHandler(logging.StreamHandler())
    try:
        app()
    except (SkewboxError, OSError) as error:
        sys.exit(f"skewbox: {error}")
    except ModuleNotFoundError as error:
        if (extra := _EXTRAS.get((error.name or "").partition(".")[0])) is None:
            raise
        sys.exit(
            f"skewbox: this needs {error.name}; install the {extra} extra: pip install '.[{extra}]'"
        )
