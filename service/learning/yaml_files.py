"""Checks the YAML files that users write for skewbox, with errors that name the file and key."""

from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from skewbox.model.errors import DataError
from skewbox.service.scene.options import describe_invalid

Model = TypeVar("Model", bound=BaseModel)


def validated(kind: type[Model], fields: Any, path: Path) -> Model:
    try:
        return kind.model_validate(fields or {})
    except ValidationError as error:
        raise DataError(f"{path}: {describe_invalid(error.errors())}") from None
