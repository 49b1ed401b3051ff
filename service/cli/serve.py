"""`skewbox serve`."""

from typing import Annotated

from typer import Option

from skewbox.service.cli.shared import Backend, Precision, loading_for_good


def command(
    host: Annotated[
        str | None, Option(help="Default: 127.0.0.1. Others need SKEWBOX_API_KEY")
    ] = None,
    port: Annotated[int | None, Option(help="Default: 8000")] = None,
    model: Annotated[
        list[str] | None,
        Option(help="A folder or hf://owner/name; repeat for several. Default: the bundled model"),
    ] = None,
    backend: Backend = None,
    precision: Precision = None,
) -> None:
    """Serve the HTTP API and the web page.

    Limits and other settings are SKEWBOX_ variables, which docs/deployment.md lists.

    \b
    Examples:
      skewbox serve    # then open http://localhost:8000, or:
      curl -F image=@scene.tif 'localhost:8000/detect?classes=ship,plane'
      SKEWBOX_INPUT_ROOTS=/imagery skewbox serve --model my-model
      SKEWBOX_API_KEY=KEY skewbox serve --host 0.0.0.0
    """
    with loading_for_good():
        from skewbox.service.api.server import serve
        from skewbox.service.settings import Settings

    serve(
        Settings.load(
            host=host, port=port, model=model or None, backend=backend, precision=precision
        )
    )
