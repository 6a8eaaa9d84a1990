"""Reads a checkpoint's small files."""

import json
from pathlib import Path
from typing import Any

from model_executor.types.errors import CheckpointError
from model_executor.types.text_file import decode_text

MAX_JSON_BYTES = 256 * 2**20  # the index of a model with 100,000 tensors takes about 10 MB


def require_content(path: Path) -> None:
    """Fail if the file is unreadable, or is the pointer that a clone without Git LFS leaves in its place."""
    try:
        with path.open("rb") as file:
            start = file.read(64)
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror}.") from None
    if start.startswith(b"version https://git-lfs"):
        raise CheckpointError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder.")


def read_json(path: Path) -> dict[str, Any] | list[Any] | None:
    """None if there is no such file."""
    if not (path.is_file() or path.is_symlink()):
        return None
    require_content(path)
    if path.stat().st_size > MAX_JSON_BYTES:
        raise CheckpointError(f"{path} is larger than {MAX_JSON_BYTES >> 20} MiB, the limit for a JSON file.")
    try:
        content = json.loads(decode_text(path.read_bytes()))
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(content, dict | list):
        raise CheckpointError(f"{path} must hold a JSON object or list.")
    return content


def read_json_object(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    content = read_json(path)
    if isinstance(content, list):
        raise CheckpointError(f"{path} must hold a JSON object, but holds a list.")
    return content or {}


def path_inside(folder: Path, name: object, named_by: str) -> Path:
    """`folder / name`, for a name that a checkpoint supplied.

    The name is checked, not where it resolves to: the hub cache's files are symlinks out of their folder.
    """
    if not isinstance(name, str) or not name or "\0" in name or Path(name).anchor or ".." in Path(name).parts:
        raise CheckpointError(f"{named_by} names {name!r}, which is not a path inside {folder}.")
    return folder / name
