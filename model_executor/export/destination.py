"""A folder that appears whole or not at all, and replaces nothing that an export did not write."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from model_executor.engine.interrupts import HeldInterrupt
from model_executor.loaders.manifest import MANIFEST
from model_executor.types.checkpoint_file import read_json_object
from model_executor.types.errors import ConfigError


@contextmanager
def folder_written_whole(name: str | os.PathLike[str], overwrite: bool) -> Iterator[Path]:
    """An empty folder that takes this name only if the block ends well. Until then, an older one stays as it was."""
    path = Path(os.path.realpath(os.path.expanduser(name)))
    nearest = next(filter(os.path.exists, path.parents), path)  # Missing parents are made only at the end.
    draft = nearest / f".{path.name}.{secrets.token_hex(4)}.part"
    try:
        _require_replaceable(path, overwrite)
        draft.mkdir()
        yield draft
        for file in files_in(draft):
            with (draft / file).open("r+b") as written:
                os.fsync(written.fileno())
        _require_replaceable(path, overwrite)  # again, since writing takes minutes
        with HeldInterrupt():
            _swap(draft, path)
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ConfigError(f"Cannot write {name}: {cause}. Nothing was changed.") from None
    finally:
        with HeldInterrupt():
            shutil.rmtree(draft, ignore_errors=True)


def files_in(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if not path.is_dir())


def _require_replaceable(path: Path, overwrite: bool) -> None:
    if not os.path.lexists(path):
        return
    if not path.is_dir():
        raise ConfigError(f"{path} exists, and is not a folder. Choose another name.")
    if path.is_mount() or path == Path.cwd():
        raise ConfigError(f"{path} is the current folder or a mount point, and cannot be replaced. Name one inside it.")
    listed = read_json_object(path / MANIFEST).get("files")
    if not isinstance(listed, list) and any(path.iterdir()):
        raise ConfigError(f"{path} is neither empty nor an export, so even --overwrite keeps it. Choose another name.")
    if not overwrite:
        raise ConfigError(f"{path} exists. Choose another name, or pass --overwrite.")
    if strays := [file for file in files_in(path) if file != MANIFEST and file not in (listed or ())]:
        raise ConfigError(f"{path} holds {strays[0]}, which no export wrote. Move it away, or choose another name.")


def _swap(draft: Path, path: Path) -> None:
    old = draft.with_suffix(".old")
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.exists():
        path.rename(old)
    try:
        draft.rename(path)
    except OSError:
        if old.exists():
            old.rename(path)
        raise
    shutil.rmtree(old, ignore_errors=True)
