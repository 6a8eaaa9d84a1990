"""One commit's folder in the hub's cache. Other programs fill it too, each with only the files that it reads."""

import logging
import secrets
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Self

from model_executor.loaders.weight_files import ADAPTER_CONFIG

logger = logging.getLogger(__name__)


class Snapshot:
    def __init__(self, repo_id: str, folder: Path) -> None:
        self.repo_id = repo_id
        self.folder = folder
        self._repo_folder = folder.parent.parent
        self._absent = self._repo_folder / ".no_exist" / folder.name  # where the client notes what a commit lacks

    @classmethod
    def cached(cls, repo_id: str, revision: str) -> Self | None:
        from huggingface_hub import try_to_load_from_cache

        for name in ("config.json", ADAPTER_CONFIG):
            config = try_to_load_from_cache(repo_id, name, revision=revision)
            if isinstance(config, str):
                return cls(repo_id, Path(config).parent)
        return None

    @cached_property
    def listing(self) -> list[str] | None:
        """All of the commit's files, where `snapshot_download` has left word of them."""
        import huggingface_hub

        if read_tree := getattr(huggingface_hub, "get_cached_repo_tree", None):
            with suppress(huggingface_hub.errors.CachedRepoTreeNotFoundError):
                return [file.path for file in read_tree(self.repo_id, revision=self.folder.name)]
        # Older clients keep no list. Every repository has this file, and only a download of all files fetches it.
        if (self.folder / ".gitattributes").exists():
            return [path.relative_to(self.folder).as_posix() for path in self.folder.rglob("*")]
        return None

    def known_absent(self, name: str) -> bool:
        return (self._absent / name).is_file()

    def note_absent(self, names: Iterable[str]) -> None:
        """So that a start without the hub can tell a file that does not exist from one that was never fetched."""
        with suppress(OSError):  # The cache may be read-only.
            self._absent.mkdir(parents=True, exist_ok=True)
            for name in names:
                if not self.known_absent(name):
                    (self._absent / name).touch()

    def stand_for(self, revision: str) -> None:
        """From now on, this is the commit that a start without the hub finds for that branch or tag."""
        if revision == self.folder.name:
            return
        ref = self._repo_folder / "refs" / revision
        draft = self._repo_folder / f"ref.{secrets.token_hex(4)}"
        try:
            if not ref.exists() or ref.read_text() != self.folder.name:
                ref.parent.mkdir(parents=True, exist_ok=True)
                draft.write_text(self.folder.name)
                draft.replace(ref)
        except OSError as error:
            logger.warning("Without the hub, this commit of %s will not be found: %s", self.repo_id, error)
