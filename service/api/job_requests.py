"""From the body of `POST /jobs` to a job on disk."""

import asyncio
import hashlib
from pathlib import Path
from typing import Annotated, Any

from fastapi import HTTPException, Request
from pydantic import Field, StringConstraints, ValidationError
from pydantic_core import to_json

from skewbox.model.config import Record
from skewbox.service.api.answers import SearchQuery
from skewbox.service.api.uploads import Upload
from skewbox.service.jobs.expansion import distinct, expand
from skewbox.service.jobs.models import Served
from skewbox.service.jobs.records import Entry, Inputs, Order, State
from skewbox.service.jobs.store import Store
from skewbox.service.scene.errors import MissingError, TooLargeError
from skewbox.service.scene.options import describe_invalid
from skewbox.service.scene.plan import check_options
from skewbox.service.settings import Settings

_MAX_JSON_BYTES = 32 << 20
_HOW_TO_SEND = (
    'send {"inputs": ["path, folder or URL", ...]} or upload with curl -F image=@FILE, and put '
    "options in the URL"
)


class JobQuery(SearchQuery):
    mosaic: bool = Field(
        False, description="The inputs are parts of one picture: merge objects that they share"
    )


class NamedInputs(Record):
    inputs: list[Annotated[str, StringConstraints(min_length=1, max_length=8192)]] = Field(
        min_length=1, description="Files, folders, globs and URLs inside SKEWBOX_INPUT_ROOTS"
    )
    aoi: dict[str, Any] | str | None = Field(None, description="GeoJSON polygons to search")


async def read_named(request: Request, settings: Settings) -> NamedInputs:
    body, limit = bytearray(), min(_MAX_JSON_BYTES, settings.max_upload_bytes)
    chunks, deadline = request.stream(), settings.max_request_seconds
    try:
        async with asyncio.timeout(deadline):
            while chunk := await asyncio.wait_for(anext(chunks, b""), settings.max_stall_seconds):
                body += chunk
                if len(body) > limit:
                    raise TooLargeError(f"the JSON is over {limit:,} bytes; name a folder instead")
    except TimeoutError:
        raise HTTPException(408, "the request stalled; send it again") from None
    try:
        return NamedInputs.model_validate_json(body.removeprefix(b"\xef\xbb\xbf"))
    except ValidationError as error:
        errors = [part | {"loc": ("body", *part["loc"][:1])} for part in error.errors()[:3]]
        raise HTTPException(422, f"{describe_invalid(errors)}; {_HOW_TO_SEND}") from None


def submit(
    store: Store,
    folder: Path,
    served: Served,
    query: JobQuery,
    body: NamedInputs | Upload,
    key: str | None,
) -> str:
    """The id of the new job, or of the one that `key` already stands for."""
    settings, runtime = store.settings, served.batcher.runtime
    aoi = to_json(body.aoi).decode() if isinstance(body.aoi, dict) else body.aoi
    order = Order(
        options=query.options(aoi),
        mosaic=query.mosaic,
        model=runtime.card.name,
        model_folder=str(served.folder),
        model_digest=served.digest,
        roots=settings.input_roots,
        uploaded=isinstance(body, Upload),
    )
    check_options(order.options, runtime.card)
    # A coordinator's own best precision need not be that of its workers.
    open_choice = settings.scheduler and settings.precision == "auto" and not order.uploaded
    state = State(model=order.model, precision=None if open_choice else runtime.precision)
    files = [path for path in sorted(folder.rglob("*")) if path.is_file()]
    state.upload_bytes = sum(path.stat().st_size for path in files)
    if key:
        state.request_digest = _digest(query, body, files)
        if job := store.repeated(key, state):
            return job
    inputs = _uploaded(body, folder) if isinstance(body, Upload) else _named(body, settings)
    state.total, state.skipped = len(inputs.entries), len(inputs.skipped)
    state.done = state.failed = len(inputs.errors)
    return store.add(folder, order, state, inputs, key)


def _uploaded(upload: Upload, folder: Path) -> Inputs:
    names = distinct(source.name for source in upload.sources)
    return Inputs(
        [
            Entry(index, name, Path(source.path).relative_to(folder).as_posix(), source.sidecars)
            for index, (name, source) in enumerate(zip(names, upload.sources, strict=True))
        ]
    )


def _named(body: NamedInputs, settings: Settings) -> Inputs:
    found = expand(body.inputs, settings.source, settings.max_job_inputs)
    if all(image.error for image in found.images):
        raise MissingError(found.images[0].error)
    names = distinct(image.source.name for image in found.images)
    entries = [
        Entry(index, name, str(image.source.path))
        for index, (name, image) in enumerate(zip(names, found.images, strict=True))
    ]
    errors = {index: image.error for index, image in enumerate(found.images) if image.error}
    return Inputs(entries, found.skipped, errors)


def _digest(query: JobQuery, body: NamedInputs | Upload, files: list[Path]) -> str:
    named = [source.name for source in body.sources] if isinstance(body, Upload) else body.inputs
    digest = hashlib.sha256(to_json([query.model_dump(exclude_defaults=True), body.aoi, named]))
    for path in files:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()
