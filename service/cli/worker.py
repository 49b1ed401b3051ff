"""`skewbox worker`."""

from typing import Annotated

from typer import Argument, Option

from skewbox.service.cli.shared import Backend, Model, Precision


def command(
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
    from skewbox.service.jobs.worker import work
    from skewbox.service.settings import Settings

    settings = Settings.load(
        scheduler=scheduler, model=model and [model], backend=backend, precision=precision
    )
    work(settings, host, port)
