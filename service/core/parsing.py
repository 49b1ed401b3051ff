"""Parses users' options and YAML files, with errors that name the parameter."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ValidationError,
)

from skewbox.model.errors import DataError

Model = TypeVar("Model", bound=BaseModel)


def _split_commas(value: Any, *, is_whole: Callable[[str], bool] = lambda _: False) -> Any:
    parts = [value] if isinstance(value, str) else value
    if isinstance(parts, list) and all(isinstance(part, str) for part in parts):
        return [
            item.strip()
            for part in parts
            for item in ([part] if is_whole(part) else part.split(","))
        ]
    return value


CommaSeparated = BeforeValidator(_split_commas)
# The name of a folder that exists may hold a comma.
CommaSeparatedFolders = BeforeValidator(lambda value: _split_commas(value, is_whole=os.path.isdir))


def describe_invalid(errors: Sequence[Mapping[str, Any]]) -> str:
    """Words pydantic's errors as one line that names each parameter."""

    def describe(error: Mapping[str, Any]) -> str:
        name = next((part for part in reversed(error["loc"]) if isinstance(part, str)), "settings")
        if error["type"] == "extra_forbidden":
            return f"{name} is not a known parameter"
        return f"{name}: {error['msg'].removeprefix('Value error, ')}"

    return "; ".join(map(describe, errors))


def validated(kind: type[Model], fields: Any, path: Path) -> Model:
    try:
        return kind.model_validate(fields or {})
    except ValidationError as error:
        raise DataError(f"{path}: {describe_invalid(error.errors())}") from None
