"""The server's log: a JSON object a line, or text for a terminal. Neither holds secrets."""

import json
import logging
import os
import re
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Any

from skewbox.service.core.settings import Settings

_SECRET_VARIABLES = ("AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "HF_TOKEN")
# A URL's query, and its user and password.
_IN_URLS = r"(?<=\?)\S+|(?<=://)[^/\s]+(?=@)"
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f]")

_SUBJECT: ContextVar[Mapping[str, str]] = ContextVar("subject")
_log = logging.getLogger(__name__)


@contextmanager
def logging_about(**fields: str) -> Iterator[None]:
    """Adds `fields` to each line that is logged inside."""
    token = _SUBJECT.set({**subject(), **fields})
    try:
        yield
    finally:
        _SUBJECT.reset(token)


def subject() -> Mapping[str, str]:
    return _SUBJECT.get({})


class JsonFormatter(logging.Formatter):
    """Writes a JSON object a line. A record's own fields come as `extra={"fields": {...}}`."""

    def __init__(self, secrets: Sequence[str]) -> None:
        super().__init__()
        self._secret = re.compile("|".join([*map(re.escape, filter(None, secrets)), _IN_URLS]))

    def format(self, record: logging.LogRecord) -> str:
        fields = {"message": record.getMessage().strip(), **subject()}
        fields |= getattr(record, "fields", {})
        if record.exc_info:
            fields["traceback"] = self.formatException(record.exc_info)
        hidden = {
            name: self._secret.sub("***", value) if isinstance(value, str) else value
            for name, value in fields.items()
        }
        return self._line(record, hidden)

    def _line(self, record: logging.LogRecord, fields: dict[str, Any]) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        head = {"time": time, "level": record.levelname.lower(), "logger": record.name}
        return json.dumps(head | fields, separators=(",", ":"), default=str)


class TextFormatter(JsonFormatter):
    def _line(self, record: logging.LogRecord, fields: dict[str, Any]) -> str:
        words = [self.formatTime(record, "%H:%M:%S"), f"{record.levelname:7}", fields["message"]]
        words += [
            f"{name}={fields[name]}"
            for name in ("seconds", "request_id", "job", "detail")
            if name in fields
        ]
        lines = [" ".join(words), *fields.get("traceback", "").splitlines()]
        # A file's name must not forge a line, or command the terminal.
        return "\n    ".join(_CONTROL_CHARACTERS.sub(" ", line) for line in lines)


def configure_logs(settings: Settings) -> None:
    """Takes over every library's log, warnings, and the exceptions that nothing catches."""
    secrets = [os.environ.get(name, "") for name in _SECRET_VARIABLES]
    secrets += [settings.api_key.get_secret_value()] if settings.api_key else []
    as_text = settings.log_format == "text" or (
        settings.log_format == "auto" and sys.stderr.isatty()
    )
    handler = logging.StreamHandler()
    handler.setFormatter((TextFormatter if as_text else JsonFormatter)(secrets))
    handler.setLevel(settings.log_level.upper())
    logging.basicConfig(handlers=[handler], force=True)
    logging.getLogger("skewbox").handlers.clear()
    logging.getLogger("skewbox").setLevel(settings.log_level.upper())
    logging.getLogger("uvicorn").setLevel(logging.INFO)
    # GDAL warns of every oddity in a client's file.
    logging.getLogger("rasterio").setLevel(logging.ERROR)
    logging.captureWarnings(True)
    sys.excepthook = lambda kind, error, trace: _log.critical("The server failed", exc_info=error)
    threading.excepthook = lambda failure: _log.error("A thread failed", exc_info=failure.exc_value)
