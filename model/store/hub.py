"""Where a MODEL argument points: a folder, or a repository on the Hugging Face hub."""

import functools
import os
import re
import sys
from pathlib import Path

from skewbox.model.errors import ModelError
from skewbox.model.store.card import BUNDLED_MODEL, CARD_FILE, MODEL_FILES

_SCHEME = "hf://"
_NAME = re.compile(r"hf://([\w.-]+/[\w.-]+)(?:@(\w[\w.-]*(?:/\w[\w.-]*)*))?/?")


def find_model(name: str | None) -> Path:
    if name is None:
        return BUNDLED_MODEL
    return Path(name) if is_own_folder(name) else _download(name)


def is_own_folder(name: str | None) -> bool:
    """Whether it may be written to. The bundled model and the hub's cache may not."""
    return name is not None and not name.startswith(_SCHEME)


@functools.cache
def _download(name: str) -> Path:
    """Downloads a model once, so that a name means one revision while the process lives."""
    if not (parts := _NAME.fullmatch(name)):
        raise ModelError(f"{name} is not a hub name; write hf://owner/name[@revision]")
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    from huggingface_hub import constants, errors, snapshot_download, utils

    # It has read the variable already if timm imported it.
    constants.HF_HUB_DISABLE_TELEMETRY = True
    utils.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        utils.disable_progress_bars()
    repository, revision = parts.groups()
    try:
        folder = Path(
            snapshot_download(repository, revision=revision, allow_patterns=list(MODEL_FILES))
        )
    except errors.RevisionNotFoundError:
        raise ModelError(f"hf://{repository} has no revision {revision}") from None
    except errors.RepositoryNotFoundError:
        raise ModelError(
            f"{name} does not exist, or is private or gated; check the name, or set HF_TOKEN"
        ) from None
    except errors.LocalEntryNotFoundError:
        raise ModelError(
            f"{name} is not in the cache, and the hub cannot be reached; connect, or name a folder"
        ) from None
    except Exception as error:  # noqa: BLE001 - its transports raise errors of many families.
        reason = " ".join(str(error).split())[:200]
        raise ModelError(f"{name} could not be downloaded: {reason}") from None
    if not (folder / CARD_FILE).is_file():
        raise ModelError(
            f"{name} is not a skewbox model: it has no {CARD_FILE}; download its weights and "
            "run 'skewbox import'"
        )
    return folder
