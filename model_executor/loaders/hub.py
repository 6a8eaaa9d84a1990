"""Files of a model on the Hugging Face hub, through its local cache. The client is slow to import, so only on use."""

import glob
import logging
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path

from model_executor.loaders.manifest import MANIFEST
from model_executor.loaders.tensors import INDEX
from model_executor.loaders.tokenizer import TOKENIZER_FILES
from model_executor.types.errors import CheckpointError
from model_executor.types.values import first_line

logger = logging.getLogger(__name__)

# All that is needed before the weights. Names are exact because repositories also hold logs and other formats.
SMALL_FILES = (
    "config.json",
    MANIFEST,
    "generation_config.json",
    INDEX,
    *TOKENIZER_FILES,
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
    "*.ttf",  # ERNIE draws a timestamp on each video frame
    "modules.json",
    "config_sentence_transformers.json",
    "sentence_bert_config.json",
    "[0-9]_*/config.json",  # sentence-transformers modules, such as 1_Pooling and 2_Dense
    "[0-9]_*/model.safetensors",
)
_TIMEOUT_SECONDS = 10  # then a cached model starts without the hub


class HubRepo:
    """One revision of a repository, with its small files in `folder`.

    `files` lists the repository, or is None where the hub cannot be reached and the cache has to do.
    """

    def __init__(self, repo_id: str) -> None:
        from huggingface_hub import HfApi, try_to_load_from_cache
        from huggingface_hub.errors import HFValidationError, OfflineModeIsEnabled

        self.repo_id = repo_id
        self.files: list[str] | None = None
        try:
            config = try_to_load_from_cache(repo_id, "config.json")
        except HFValidationError:
            raise CheckpointError(
                f"There is no such folder as {repo_id!r}, and it is not a hub id (owner/name)."
            ) from None
        cached = Path(config).parent if isinstance(config, str) else None
        try:
            info = HfApi().model_info(repo_id, timeout=_TIMEOUT_SECONDS)
        except Exception as error:  # the client's network errors have no common base across its versions
            if cached is None:
                raise self._explain(error) from error
            if not isinstance(error, OfflineModeIsEnabled):
                logger.warning("Using the cached %s, since the hub gave no answer: %s", repo_id, first_line(error))
            self.folder = cached
            return
        self.files = [file.rfilename for file in info.siblings or ()]
        if "config.json" not in self.files:
            raise CheckpointError(f"{repo_id} has no config.json, so it is not a checkpoint in transformers' format.")
        small = [name for name in self.files if any(fnmatchcase(name, pattern) for pattern in SMALL_FILES)]
        if cached is not None and cached.name == info.sha:
            self.folder = cached
            self.fetch(small)
        else:
            self.folder = self._download(small, "main")  # by name, so that the cache can find it when offline

    def fetch(self, names: Iterable[str]) -> None:
        """Download those of the files that the repository has and the cache lacks."""
        missing = [name for name in names if not (self.folder / name).is_file()]
        if missing and self.files is None:
            raise CheckpointError(f"{missing[0]} of {self.repo_id} is not in the cache, and the hub cannot be reached.")
        if offered := [name for name in missing if name in (self.files or ())]:
            self._download(offered, self.folder.name)

    def _download(self, names: list[str], revision: str) -> Path:
        from huggingface_hub import snapshot_download

        try:
            patterns = [glob.escape(name) for name in names]
            return Path(snapshot_download(self.repo_id, revision=revision, allow_patterns=patterns))
        except Exception as error:
            raise self._explain(error) from error

    def _explain(self, error: Exception) -> CheckpointError:
        from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

        if isinstance(error, GatedRepoError):
            return CheckpointError(
                f"{self.repo_id} is gated. Ask for access on its hub page, then run `hf auth login`."
            )
        if isinstance(error, RepositoryNotFoundError):
            return CheckpointError(
                f"{self.repo_id!r} is neither a folder nor a model on the hub. "
                "Check the spelling; for a private model, run `hf auth login`."
            )
        return CheckpointError(
            f"{self.repo_id!r} is not a folder, and cannot be downloaded from the hub: {first_line(error)}"
        )
