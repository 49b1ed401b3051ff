"""The application, built from the collaborators that it is handed."""

from importlib.metadata import version
from pathlib import Path
from typing import Any

from fastapi import Depends, FastAPI, HTTPException

from skewbox.service.api.access import Gate
from skewbox.service.api.detect import detect_router
from skewbox.service.api.jobs import jobs_router
from skewbox.service.api.problems import answer_with_problems, problem
from skewbox.service.api.quota import Quota
from skewbox.service.jobs.errors import ConflictError
from skewbox.service.jobs.runner import Runner
from skewbox.service.settings import Settings


def create_app(settings: Settings, runner: Runner, uploads: Path) -> FastAPI:
    batchers = {name: served.batcher for name, served in runner.models.served.items()}
    quota = Quota(settings.max_temporary_bytes, uploads)
    # FastAPI's own documentation pages would load scripts from a third party.
    app = FastAPI(title="skewbox", version=version("skewbox"), docs_url=None, redoc_url=None)
    guarded = [Depends(Gate(settings))]
    answer_with_problems(app)
    app.add_exception_handler(ConflictError, lambda request, error: problem(409, str(error)))
    app.include_router(detect_router(settings, batchers, uploads, quota), dependencies=guarded)
    app.include_router(jobs_router(runner, uploads, quota), dependencies=guarded)

    @app.get("/healthz")
    async def alive() -> dict[str, str]:
        """The process is answering."""
        return {"status": "alive"}

    @app.get("/readyz")
    async def ready() -> dict[str, str]:
        """Every model is loaded, warm and taking tiles."""
        if not all(batcher.running for batcher in batchers.values()):
            raise HTTPException(503, "a model is not running", {"Retry-After": "5"})
        return {"status": "ready"}

    @app.get("/models", dependencies=guarded)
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

    return app
