"""Files of a model on the Hugging Face hub, through its local cache. The client is slow to import, so only on use."""

import glob
import logging
import time
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, TypeVar

from model_executor.config.settings import MAIN_BRANCH
from model_executor.core.errors import CheckpointError
from model_executor.core.values import first_line
from model_executor.loaders.generation_config import GENERATION_CONFIG
from model_executor.loaders.hub_cache import Snapshot
from model_executor.loaders.manifest import MANIFEST
from model_executor.loaders.quantized_formats.modelopt import MODELOPT_CONFIG
from model_executor.loaders.tokenizer import TOKENIZER_FILES
from model_executor.loaders.transformer_module import MODULE_CONFIGS
from model_executor.loaders.weight_files import ADAPTER_CONFIG, INDEX

T = TypeVar("T")

logger = logging.getLogger(__name__)

PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
# All that is needed before the weights. Names are exact because repositories also hold logs and other formats.
SMALL_FILES = (
    "config.json",
    MANIFEST,
    MODELOPT_CONFIG,
    GENERATION_CONFIG,
    INDEX,
    ADAPTER_CONFIG,
    *TOKENIZER_FILES,
    *PROCESSOR_FILES,
    "*.ttf",  # ERNIE draws a timestamp on each video frame
    "modules.json",
    "config_sentence_transformers.json",
    *MODULE_CONFIGS,
    "[0-9]_*/config.json",  # sentence-transformers modules, such as 1_Pooling and 2_Dense
    "[0-9]_*/model.safetensors",
)
_TIMEOUT_SECONDS = 10  # then a cached model starts without the hub
_BUSY = (429, 500, 502, 503, 504)
_PATIENCE_SECONDS = 30  # in all, between the tries of one call to a busy hub
_CACHED_PATIENCE_SECONDS = 1


class HubRepo:
    """One commit of a repository, with its small files in `folder`.

    `files` lists the repository. It is None where the hub cannot be reached, and the cache has no list either.
    """

    def __init__(self, repo_id: str, revision: str) -> None:
        from huggingface_hub.errors import HFValidationError, OfflineModeIsEnabled

        self.repo_id = repo_id
        self._revision = revision
        self.files: list[str] | None = None
        try:
            cached = Snapshot.cached(repo_id, revision)
        except HFValidationError:
            raise CheckpointError(
                f"There is no such folder as {repo_id!r}, and it is not a hub id (owner/name)."
            ) from None
        self._online = True
        try:
            self._snapshot = self._newest(_PATIENCE_SECONDS if cached is None else _CACHED_PATIENCE_SECONDS)
        except CheckpointError:
            raise
        except Exception as error:  # the client's network errors have no common base across its versions
            if cached is None:
                raise self._explain(error) from error
            if not isinstance(error, OfflineModeIsEnabled):
                cause = first_line(error) + _how_to_log_in(error)
                logger.warning("Using the cached %s, since the hub gave no answer: %s", repo_id, cause)
            self._online = False
            self._snapshot = cached
            self.files = cached.listing
        self.folder = self._snapshot.folder
        if cached is None:
            self.keep()

    def keep(self) -> None:
        """Use this commit when offline. Until its weights are here, one that was cached before must stay in use."""
        if self._online:
            self._snapshot.stand_for(self._revision)

    def fetch(self, names: Iterable[str]) -> None:
        """Download those of the files that the repository has and the cache lacks."""
        missing = [name for name in names if not (self.folder / name).is_file()]
        if missing and not self._online:
            raise CheckpointError(f"{missing[0]} of {self.repo_id} is not in the cache, and the hub cannot be reached.")
        try:
            if offered := [name for name in missing if name in (self.files or ())]:
                self._download(offered, self.folder.name, _PATIENCE_SECONDS, f"Downloading {self.repo_id}")
        except Exception as error:
            raise self._explain(error) from error

    def unavailable(self, *alternatives: str) -> str | None:
        """The first of the files that the repository has, or may have, and that cannot be had."""
        if self._online:
            self.fetch(alternatives)
        missing = [name for name in alternatives if not (self.folder / name).is_file()]
        if self.files is not None:
            return next((name for name in missing if name in self.files), None)
        if len(missing) < len(alternatives):  # Whoever fetched one of them has looked for the others.
            return None
        return next((name for name in missing if not self._snapshot.known_absent(name)), None)

    def _newest(self, patience: float) -> Snapshot:
        from huggingface_hub import HfApi

        branch = None if self._revision == MAIN_BRANCH else self._revision
        info = _retried(lambda: HfApi().model_info(self.repo_id, revision=branch, timeout=_TIMEOUT_SECONDS), patience)
        self.files = files = [file.rfilename for file in info.siblings or ()]
        if "config.json" not in files and ADAPTER_CONFIG not in files:
            raise CheckpointError(
                f"{self.repo_id} has no config.json, so it is not a checkpoint in transformers' format."
            )
        small = [name for name in files if any(fnmatchcase(name, pattern) for pattern in SMALL_FILES)]
        commit = str(info.sha)
        snapshot = Snapshot.cached(self.repo_id, commit)
        if snapshot is None or not all((snapshot.folder / name).is_file() for name in small):
            snapshot = Snapshot(self.repo_id, self._download(small, commit, patience))
        snapshot.note_absent(name for name in SMALL_FILES if not glob.has_magic(name) and name not in files)
        return snapshot

    def _download(self, names: list[str], commit: str, patience: float, label: str | None = None) -> Path:
        """With a label, it shows its progress."""
        from huggingface_hub import snapshot_download

        from model_executor.loaders.hub_progress import progress_bars

        patterns = [glob.escape(name) for name in names]

        def download() -> Path:
            with progress_bars(label) as bars:
                return Path(snapshot_download(self.repo_id, revision=commit, allow_patterns=patterns, tqdm_class=bars))

        folder = _retried(download, patience)
        for name in names:  # Where the hub stops answering, the client returns whatever the cache has.
            if not (folder / name).is_file():
                raise ConnectionError(f"{name} did not arrive.")
        return folder

    def _explain(self, error: Exception) -> CheckpointError:
        from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError

        if isinstance(error, RevisionNotFoundError):
            return CheckpointError(f"{self.repo_id} has no branch, tag or commit {self._revision!r}. Check `revision`.")
        if isinstance(error, GatedRepoError):
            return CheckpointError(
                f"{self.repo_id} is gated. Ask for access on its hub page, then run `hf auth login`."
            )
        if isinstance(error, RepositoryNotFoundError):
            return CheckpointError(
                f"{self.repo_id!r} is neither a folder nor a model on the hub. "
                "Check the spelling; for a private model, run `hf auth login`."
            )
        cause = first_line(error) + _how_to_log_in(error)
        at = "" if self._revision == MAIN_BRANCH else f" at the revision {self._revision!r}"
        return CheckpointError(f"{self.repo_id!r} is not a folder, and cannot be downloaded from the hub{at}: {cause}")


def _response(error: Exception) -> Any:
    """The hub's, if the error came of one."""
    return getattr(error, "response", None) or getattr(error.__cause__, "response", None)


def _how_to_log_in(error: Exception) -> str:
    if getattr(_response(error), "status_code", None) not in (401, 403):
        return ""
    return " The hub wants a valid token with access to it: run `hf auth login`, or correct HF_TOKEN, which wins."


def _retried(call: Callable[[], T], patience: float) -> T:
    """Call again while the hub says that it is busy, and the waits add up to no more than `patience` seconds."""
    backoff = 1
    while True:
        try:
            return call()
        except Exception as error:
            response = _response(error)
            if response is None or response.status_code not in _BUSY:
                raise
            asked = response.headers.get("Retry-After", "")
            wait = max(backoff, int(asked) if asked.isdecimal() else 0)
            if wait > patience:
                raise
        time.sleep(wait)
        patience -= wait
        backoff *= 2
