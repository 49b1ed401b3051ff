"""Brings a stored card or checkpoint to today's format. Nothing else knows the earlier ones."""

import json
from pathlib import Path
from typing import Any

from skewbox.model.errors import ModelError, TrainingError

CARD_VERSION = 5
CHECKPOINT_VERSION = 5


def migrate_card(fields: dict[str, Any], path: Path) -> dict[str, Any]:
    """Checks the version. Each has only added fields, whose defaults are the earlier behaviour."""
    if fields["format_version"] > CARD_VERSION:
        raise ModelError(
            f"{path} has format version {fields['format_version']}, and this release reads up to "
            f"{CARD_VERSION}; upgrade skewbox"
        )
    return fields | {"format_version": CARD_VERSION}


def migrate_checkpoint(
    content: dict[str, Any], path: Path
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns a run's settings and its trainer's state, so that it goes on with the same crops."""
    if content["format_version"] > CHECKPOINT_VERSION:
        raise TrainingError(f"{path} is from a newer release; upgrade skewbox")
    run = json.loads(content["run"])
    if content["format_version"] < 5:
        # A run that began at version 1 has no reading: it took every image and label as stored.
        reading = run.get("reading") or {"val_share": 0, "as_stored": True}
        run["reading"] = reading | {"gsd_lines": False}
        run["sets"] = [{"classes": "all", "val_share": reading["val_share"]}]
    return run, {"scaler": {}} | content["state"]
