"""The settings of jobs and workers, beside the server's."""

from pathlib import Path
from typing import Annotated

from pydantic import Field, FilePath, NonNegativeFloat, PositiveFloat, PositiveInt
from pydantic_settings import NoDecode

from skewbox.service.scene.options import CommaSeparated
from skewbox.service.settings import Settings


class JobSettings(Settings):
    max_job_inputs: PositiveInt = 100_000
    max_job_pixels: PositiveInt = 250_000_000_000
    # For the uploads of all stored jobs. None is half of the disk that they could have.
    max_stored_bytes: PositiveInt | None = None
    job_retention_days: PositiveFloat | None = None
    # The wait before each further try of an input.
    job_retry_seconds: Annotated[list[NonNegativeFloat], NoDecode, CommaSeparated] = Field(
        [1, 5, 20], min_length=1
    )

    scheduler: str | None = None
    allow_plain_tcp: bool = False
    tls_ca_file: FilePath | None = None
    tls_cert: FilePath | None = None
    tls_key: FilePath | None = None

    @property
    def jobs_dir(self) -> Path:
        return self.data_dir.absolute() / "jobs"
