"""`skewbox serve` and `skewbox worker`."""

from typing import Annotated

from typer import Argument, Option

from skewbox.service.cli.shared import Backend, Model, Precision, loading_for_good


def serve(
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
        from skewbox.service.api.server import run_server
        from skewbox.service.core.settings import Settings

    run_server(
        Settings.load(
            host=host, port=port, model=model or None, backend=backend, precision=precision
        )
    )


def worker(
    scheduler: Annotated[
        str, Argument(envvar="SKEWBOX_SCHEDULER", help="The address of a Dask scheduler")
    ],
    model: Model = None,
    backend: Backend = None,
    precision: Precision = None,
    host: Annotated[
        str | None, Option(help="To listen on. Default: the address that reaches the scheduler")
    ] = None,
    port: Annotated[int | None, Option(min=0, max=65535, help="Default: any free one")] = None,
) -> None:
    """Search jobs' blocks for a Dask scheduler.

    Run one for each GPU. It needs the cluster extra, and the server's model and
    SKEWBOX_INPUT_ROOTS. docs/jobs.md explains the certificates for tls://.

    \b
    Examples:
      SKEWBOX_INPUT_ROOTS=/imagery skewbox worker tcp://127.0.0.1:8786
      SKEWBOX_INPUT_ROOTS=/imagery skewbox worker tls://scheduler:8786 --model my-model
    """
    from skewbox.service.core.settings import Settings
    from skewbox.service.jobs.dask.worker import work

    settings = Settings.load(
        scheduler=scheduler, model=model and [model], backend=backend, precision=precision
    )
    work(settings, host, port)
