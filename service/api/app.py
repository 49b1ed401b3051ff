"""The application, built from the collaborators that it is handed."""

from importlib.metadata import version
from pathlib import Path
from typing import Any

from fastapi import Depends, FastAPI, HTTPException
from fastapi.responses import PlainTextResponse, Response

from skewbox.service.api import metrics
from skewbox.service.api.detect import detect_router
from skewbox.service.api.jobs import jobs_router
from skewbox.service.api.middleware import KeyCheck, RequestLogger
from skewbox.service.api.responses import answer_with_problems
from skewbox.service.core.limits import AdmissionControl, Quota
from skewbox.service.core.settings import Settings
from skewbox.service.jobs.scheduler import Scheduler
from skewbox.service.web.routes import add_page

_DESCRIPTION = (
    "Finds ships, aircraft and vehicles in satellite scenes, and returns oriented boxes. "
    "`/detect` answers for one image; `/jobs` takes batches, which outlive the server."
)


class _App(FastAPI):
    def openapi(self) -> dict[str, Any]:
        from skewbox.service.api.openapi import complete

        if self.openapi_schema is None:
            self.openapi_schema = complete(super().openapi())
        return self.openapi_schema


def create_app(settings: Settings, scheduler: Scheduler, uploads: Path) -> FastAPI:
    batchers = {name: served.batcher for name, served in scheduler.models.served.items()}
    quota = Quota(settings.max_temporary_bytes, uploads)
    admission = AdmissionControl(settings.max_requests, settings.max_scenes)
    measured = metrics.Metrics(batchers, admission, scheduler.store)
    # FastAPI's own documentation pages would load scripts from a third party.
    app = _App(
        title="skewbox",
        description=_DESCRIPTION,
        version=version("skewbox"),
        docs_url=None,
        redoc_url=None,
    )
    guarded = [Depends(KeyCheck(settings))]
    answer_with_problems(app)
    detecting = detect_router(settings, batchers, uploads, quota, admission)
    app.include_router(detecting, tags=["Detection"], dependencies=guarded)
    app.include_router(
        jobs_router(scheduler, uploads, quota, admission), tags=["Jobs"], dependencies=guarded
    )
    add_page(app, settings, scheduler, guarded)

    @app.get("/healthz", tags=["Operations"])
    async def alive() -> dict[str, str]:
        """Says that the process is answering."""
        return {"status": "alive"}

    @app.get("/readyz", tags=["Operations"])
    async def ready() -> dict[str, str]:
        """Says whether every model is loaded, warm and taking tiles."""
        if not all(batcher.running for batcher in batchers.values()):
            raise HTTPException(503, "a model is not running", {"Retry-After": "5"})
        return {"status": "ready"}

    # With no key, any Host may ask, since Prometheus knows the server by a name of its own.
    @app.get(
        "/metrics",
        tags=["Operations"],
        dependencies=guarded if settings.api_key else [],
        response_class=PlainTextResponse,
    )
    def prometheus_metrics() -> Response:
        """Requests, tiles, queues, jobs and memory, in Prometheus's text format."""
        return Response(measured.text(), media_type=metrics.MEDIA_TYPE)

    @app.get("/models", tags=["Detection"], dependencies=guarded)
    async def models() -> dict[str, list[dict[str, Any]]]:
        """Each served model's card, backend and precision. The first is the default."""
        runtimes = [batcher.runtime for batcher in batchers.values()]
        return {
            "models": [
                runtime.card.model_dump(exclude={"detector"})
                | {
                    "backend": runtime.backend,
                    "precision": runtime.precision,
                    "warnings": runtime.warnings,
                }
                for runtime in runtimes
            ]
        }

    app.add_middleware(RequestLogger, metrics=measured)
    return app
