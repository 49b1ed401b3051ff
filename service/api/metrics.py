"""What `/metrics` reports. No label holds anything that a client chose."""

from collections.abc import Iterator, Mapping
from http import HTTPMethod
from importlib.metadata import version
from typing import get_args

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    Metric,
    ProcessCollector,
    disable_created_metrics,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from skewbox.service.core.limits import AdmissionControl
from skewbox.service.core.stopwatch import Stage, Stopwatch
from skewbox.service.inference.batcher import Batcher, TileQueue
from skewbox.service.jobs.store import JobStore

MEDIA_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 15, 60, 300, 3600)
# Each counter of a batcher's queue, by its field in the tally.
_TALLIES = {
    "tiles": ("skewbox_tiles", "Tiles that the model has run on"),
    "places": ("skewbox_batch_places", "Tiles that the batches had room for"),
    "model_seconds": ("skewbox_model_seconds", "Time in the model, summed over its streams"),
    "waited_seconds": ("skewbox_tile_wait_seconds", "Time that tiles waited for the model"),
}


class Metrics:
    def __init__(
        self, batchers: Mapping[str, Batcher], admission: AdmissionControl, store: JobStore
    ) -> None:
        disable_created_metrics()
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(_Readings(batchers, admission, store))
        self.in_flight = Gauge(
            "skewbox_requests_in_flight", "Requests being answered", registry=registry
        )
        self._requests = Counter(
            "skewbox_requests", "Requests", ["method", "route", "status"], registry=registry
        )
        self._seconds = Histogram(
            "skewbox_request_seconds",
            "From a request's headers to its answer's last byte",
            ["method", "route"],
            buckets=_SECONDS,
            registry=registry,
        )
        self._stages = Histogram(
            "skewbox_stage_seconds",
            "A request's time in each stage",
            ["route", "stage"],
            buckets=_SECONDS,
            registry=registry,
        )
        # A rate misses the first event of a series that did not start at zero.
        self._seconds.labels("POST", "/detect")
        for status in (200, 429, 500, 503):
            self._requests.labels("POST", "/detect", status)
        for stage in get_args(Stage):
            self._stages.labels("/detect", stage)

    def count(
        self, method: str, route: str, status: int, seconds: float, stopwatch: Stopwatch
    ) -> None:
        """Counts a finished request. `route` is a template, such as /jobs/{id}."""
        method = method if method in HTTPMethod.__members__ else "other"
        self._requests.labels(method, route, status).inc()
        self._seconds.labels(method, route).observe(seconds)
        for stage, spent in stopwatch.seconds.copy().items():
            self._stages.labels(route, stage).observe(spent)

    def text(self) -> bytes:
        return generate_latest(self._registry)


class _Readings(Collector):
    """Numbers that others keep, read when they are asked for."""

    def __init__(
        self, batchers: Mapping[str, Batcher], admission: AdmissionControl, store: JobStore
    ) -> None:
        self._batchers, self._admission, self._store = batchers, admission, store
        self._version = version("skewbox")

    def collect(self) -> Iterator[Metric]:
        yield from self._models()
        yield from self._queues()
        yield GaugeMetricFamily(
            "skewbox_requests_waiting", "Requests that wait for their turn", self._admission.waiting
        )
        jobs = GaugeMetricFamily("skewbox_jobs", "Stored jobs", labels=["status"])
        for status, count in self._store.count_by_status().items():
            jobs.add_metric([status], count)
        yield jobs
        yield GaugeMetricFamily(
            "skewbox_jobs_paused",
            "Jobs that wait for disk space or for workers",
            len(self._store.blocked_reasons),
        )

    def _models(self) -> Iterator[Metric]:
        labels = ["model", "backend", "precision", "version"]
        info = GaugeMetricFamily("skewbox_model_info", "How each model runs", labels=labels)
        streams = GaugeMetricFamily(
            "skewbox_model_streams", "Batches that can run at once", labels=["model"]
        )
        for name, batcher in self._batchers.items():
            runtime = batcher.runtime
            info.add_metric([name, runtime.backend, runtime.precision, self._version], 1)
            streams.add_metric([name], runtime.streams)
        yield from (info, streams)

    def _queues(self) -> Iterator[Metric]:
        labels = ["model", "queue"]
        queues: dict[tuple[str, str], TileQueue] = {}
        for name, batcher in self._batchers.items():
            queues |= {(name, "requests"): batcher, (name, "jobs"): batcher.background}
        for field, (metric, meaning) in _TALLIES.items():
            counter = CounterMetricFamily(metric, meaning, labels=labels)
            for values, queue in queues.items():
                counter.add_metric(values, getattr(queue.statistics, field))
            yield counter
        depth = GaugeMetricFamily(
            "skewbox_tiles_waiting", "Tiles that wait for the model", labels=labels
        )
        for values, queue in queues.items():
            depth.add_metric(values, queue.waiting)
        yield depth
