"""Finds a checkpoint's preprocessing settings, wherever its version of transformers put them."""

import json
from pathlib import Path
from typing import Any

from model_executor.types.errors import CheckpointError

_OWN_FILES = {"image": "preprocessor_config.json", "video": "video_preprocessor_config.json"}


def read_settings(folder: Path, kind: str) -> dict[str, Any]:
    """The settings for "image" or "video" without those that are null; empty if the folder has none."""
    settings = _read(folder / "processor_config.json").get(f"{kind}_processor") or _read(folder / _OWN_FILES[kind])
    return {key: value for key, value in settings.items() if value is not None}


def _read(path: Path) -> dict[str, Any]:
    if not path.exists():
        return {}
    try:
        settings = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise CheckpointError(f"{path} cannot be read: {error}") from error
    if not isinstance(settings, dict):
        raise CheckpointError(f"{path} must hold a JSON object.")
    return settings
