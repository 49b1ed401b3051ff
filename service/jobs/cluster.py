"""The connection to a Dask scheduler, which is made again whenever it is lost."""

import logging
import threading
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self, cast

import dask
from distributed import Client, Security
from distributed.comm import get_address_host, parse_address

from skewbox.model.config import Precision
from skewbox.service.jobs.errors import ClusterAwayError
from skewbox.service.scene.errors import OptionError
from skewbox.service.settings import Settings

_SECONDS_BETWEEN_LOOKS = 0.5
_CONNECT_SECONDS = 5

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Member:
    """A worker, by what it offers."""

    address: str
    threads: int
    digest: str
    precision: Precision
    backend: str
    model: str


def security_for(settings: Settings, role: str) -> Security:
    """Checks the address and certificates. Dask's own configuration gives any that are unset."""
    address = settings.scheduler or ""
    try:
        scheme = parse_address(address)[0]
        get_address_host(address)
    except ValueError:
        scheme = ""
    if scheme not in ("tcp", "tls"):
        raise OptionError(f"scheduler: {address!r} is not like tls://HOST:8786 or tcp://HOST:8786")
    files = {
        "tls_ca_file": settings.tls_ca_file,
        f"tls_{role}_cert": settings.tls_cert,
        f"tls_{role}_key": settings.tls_key,
    }
    given: dict[str, Any] = {name: str(path) for name, path in files.items() if path}
    if given and scheme != "tls":
        raise OptionError(f"scheduler: certificates are set, so {address} must begin with tls://")
    security = Security(require_encryption=scheme == "tls", **given)
    try:
        context = security.get_connection_args(role)["ssl_context"]
    except OSError as error:
        raise OptionError(f"the TLS certificates or key cannot be used: {error}") from None
    if scheme == "tls" and context is None:
        raise OptionError("tls:// needs SKEWBOX_TLS_CA_FILE, SKEWBOX_TLS_CERT and SKEWBOX_TLS_KEY")
    return security


class Cluster:
    """Connects in the background, so that the server starts and serves /detect without it."""

    def __init__(self, settings: Settings) -> None:
        self.address, self._security = settings.scheduler, security_for(settings, "client")
        self.members: list[Member] = []
        # Why there is no connection.
        self.fault: str | None = f"connecting to the scheduler at {self.address}"
        self._client: Client | None = None
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="cluster", daemon=True)
        # Its profiler samples the event loop a hundred times a second.
        dask.config.set({"distributed.worker.profile.enabled": False})

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._closing.set()
        self._thread.join(2 * _CONNECT_SECONDS)

    @property
    def client(self) -> Client:
        client = self._client
        if client is None or client.status != "running":
            raise ClusterAwayError(self.fault or f"the scheduler at {self.address} was lost")
        return client

    def _watch(self) -> None:
        while not self._closing.is_set():
            try:
                self._look()
            except Exception as error:  # noqa: BLE001 - Dask's transports raise many kinds.
                fault = f"the scheduler at {self.address} cannot be reached"
                if "ssl" in repr(error.__cause__ or error).lower():
                    fault += "; check that one authority signed both ends' certificates"
                if fault != self.fault:
                    _log.warning("Jobs wait, since %s: %r", fault, error)
                self.fault, self.members = fault, []
                self._disconnect()
            self._closing.wait(_SECONDS_BETWEEN_LOOKS)
        self._disconnect()

    def _look(self) -> None:
        if self._client is None:
            self._client = Client(
                self.address,
                security=self._security,
                timeout=_CONNECT_SECONDS,
                set_as_default=False,
            )
        client = self.client
        info = client.sync(cast(Any, client.scheduler).identity, n_workers=-1, callback_timeout=60)
        self.members = [
            member
            for address, worker in info["workers"].items()
            if (member := _member(address, worker))
        ]
        self.fault = None

    def _disconnect(self) -> None:
        client, self._client = self._client, None
        if client is not None:
            with suppress(Exception):
                client.close(timeout=2)


def _member(address: str, worker: dict[str, Any]) -> Member | None:
    """None for a plain Dask worker."""
    offers = dict(name.split(" ", 1) for name in worker["resources"] if " " in name)
    if not {"skewbox", "runs"} <= offers.keys():
        return None
    digest, precision = offers["skewbox"].split()
    return Member(address, worker["nthreads"], digest, precision, *offers["runs"].split(" ", 1))
