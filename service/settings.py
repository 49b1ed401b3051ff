"""The server's settings. Each is also the environment variable SKEWBOX_<NAME>."""

from pathlib import Path
from typing import Annotated, Any, Self

import platformdirs
from pydantic import Field, PositiveInt, SecretStr, ValidationError
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from skewbox.model.card import BUNDLED_MODEL
from skewbox.service.scene.errors import OptionError
from skewbox.service.scene.options import CommaSeparated, describe_invalid


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="SKEWBOX_", env_ignore_empty=True)

    host: str = "127.0.0.1"
    port: int = Field(8000, ge=0, le=65535)
    # Model folders. The first is the default, and none means the bundled one.
    model: Annotated[list[Path], NoDecode, CommaSeparated] = []
    backend: str = "auto"
    precision: str = "auto"
    data_dir: Path = platformdirs.user_data_path("skewbox")

    api_key: SecretStr | None = None
    allow_anonymous: bool = False
    # Where a container's port is published, which then counts instead of `host`.
    published_on: str | None = None

    max_upload_bytes: PositiveInt = 4 << 30
    max_pixels: PositiveInt = 2_500_000_000
    # Requests that upload or wait their turn, and those among them that are being searched.
    max_requests: PositiveInt = 32
    max_scenes: PositiveInt = 8

    @property
    def models(self) -> list[Path]:
        return self.model or [BUNDLED_MODEL]

    @property
    def engine_cache(self) -> Path:
        return self.data_dir / "engines"

    @classmethod
    def load(cls, **flags: Any) -> Self:
        """The environment's settings, overridden by each flag that was given."""
        try:
            return cls(**{name: value for name, value in flags.items() if value is not None})
        except ValidationError as error:
            raise OptionError(describe_invalid(error.errors())) from None
