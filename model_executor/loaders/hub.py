"""Files of a model on the Hugging Face hub, through its local cache."""

import glob
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path

from huggingface_hub import HfApi, snapshot_download, try_to_load_from_cache
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

from model_executor.types.errors import CheckpointError

# All that is needed before the weights. Names are exact because repositories also hold logs and other formats.
SMALL_FILES = (
    "config.json",
    "model_executor.json",  # an export's manifest
    "generation_config.json",
    "model.safetensors.index.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "added_tokens.json",
    "special_tokens_map.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "spiece.model",
    "sentencepiece.bpe.model",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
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
        self.repo_id = repo_id
        self.files: list[str] | None = None
        config = try_to_load_from_cache(repo_id, "config.json")
        cached = Path(config).parent if isinstance(config, str) else None
        try:
            info = HfApi().model_info(repo_id, timeout=_TIMEOUT_SECONDS)
        except Exception as error:  # the client's network errors have no common base across its versions
            if cached is None:
                raise self._explain(error) from error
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
        try:
            patterns = [glob.escape(name) for name in names]
            return Path(snapshot_download(self.repo_id, revision=revision, allow_patterns=patterns))
        except Exception as error:
            raise self._explain(error) from error

    def _explain(self, error: Exception) -> CheckpointError:
        if isinstance(error, GatedRepoError):
            return CheckpointError(
                f"{self.repo_id} is gated. Ask for access on its hub page, then run `hf auth login`."
            )
        if isinstance(error, RepositoryNotFoundError):
            return CheckpointError(
                f"{self.repo_id!r} is neither a folder nor a model on the hub. "
                "Check the spelling; for a private model, run `hf auth login`."
            )
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        return CheckpointError(f"{self.repo_id!r} is not a folder, and cannot be downloaded from the hub: {cause}")
