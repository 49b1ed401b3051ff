"""The server's settings. Each is also the environment variable SKEWBOX_<NAME>."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import platformdirs
from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    SecretStr,
    ValidationError,
    field_validator,
)
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from skewbox.model.store.hub import find_model
from skewbox.service.core.addresses import normal_root
from skewbox.service.core.errors import OptionError
from skewbox.service.core.limits import Limits
from skewbox.service.core.parsing import CommaSeparated, CommaSeparatedFolders, describe_invalid


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="SKEWBOX_", env_ignore_empty=True)

    host: str = "127.0.0.1"
    port: int = Field(8000, ge=0, le=65535)
    # Model folders or hf:// names. The first is the default, and none means the bundled one.
    model: Annotated[list[str], NoDecode, CommaSeparatedFolders] = []
    backend: str = "auto"
    precision: str = "auto"
    data_dir: Path = platformdirs.user_data_path("skewbox")
    # `auto` is text on a terminal, and otherwise JSON.
    log_format: Literal["auto", "json", "text"] = "auto"
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    # How long requests in flight have to finish, once the server is told to stop.
    shutdown_seconds: PositiveInt = 45

    api_key: SecretStr | None = None
    allow_anonymous: bool = False
    # Where a container's port is published, which then counts instead of `host`.
    published_on: str | None = None

    # The folders and URL prefixes that requests may name.
    input_roots: Annotated[list[str], NoDecode, CommaSeparatedFolders] = []

    max_upload_bytes: PositiveInt = 4 << 30
    # The disk for all uploads and tiled copies in flight. None is half of the free disk.
    max_temporary_bytes: PositiveInt | None = None
    max_pixels: PositiveInt = 16_000_000_000
    max_bands: PositiveInt = Limits.bands
    max_block_bytes: PositiveInt = Limits.block_bytes
    max_request_seconds: PositiveFloat = 3600
    max_stall_seconds: PositiveFloat = 30
    # Requests in flight, and how many large ones are searched at once, beside as many small ones.
    max_requests: PositiveInt = 32
    max_scenes: PositiveInt = 8

    max_job_inputs: PositiveInt = 100_000
    max_job_pixels: PositiveInt = 250_000_000_000
    # The disk for the uploads of all stored jobs. None is half of what they could have.
    max_stored_bytes: PositiveInt | None = None
    job_retention_days: PositiveFloat | None = None
    # The wait before each further try of an input.
    job_retry_seconds: Annotated[list[NonNegativeFloat], NoDecode, CommaSeparated] = Field(
        [1, 5, 20], min_length=1
    )

    scheduler: str | None = None
    allow_plain_tcp: bool = False
    tls_ca_file: Path | None = None
    tls_cert: Path | None = None
    tls_key: Path | None = None

    @field_validator("input_roots")
    @classmethod
    def _normal_roots(cls, roots: list[str]) -> list[str]:
        return [normal_root(root) for root in roots if root]

    @field_validator("log_format", "log_level", mode="before")
    @classmethod
    def _any_case(cls, word: str) -> str:
        return word.lower()

    @property
    def limits(self) -> Limits:
        return Limits(
            pixels=self.max_pixels, bands=self.max_bands, block_bytes=self.max_block_bytes
        )

    @property
    def job_limits(self) -> Limits:
        remedy = "search a part with bbox, or raise SKEWBOX_MAX_JOB_PIXELS"
        return replace(self.limits, pixels=self.max_job_pixels, pixels_remedy=remedy)

    @property
    def models(self) -> list[Path]:
        return [find_model(name) for name in self.model] or [find_model(None)]

    @property
    def engine_cache(self) -> Path:
        return self.data_dir / "engines"

    @property
    def jobs_dir(self) -> Path:
        return self.data_dir.absolute() / "jobs"

    @classmethod
    def load(cls, **flags: Any) -> Self:
        """The environment's settings, overridden by each flag that was given."""
        try:
            return cls(**{name: value for name, value in flags.items() if value is not None})
        except ValidationError as error:
            raise OptionError(describe_invalid(error.errors())) from None
