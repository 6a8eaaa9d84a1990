"""What a batch's answers depend on beside their lines. Each result records it, so that a resumed job mixes nothing."""

import json
import zlib
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from model_executor.config.settings import Settings
from model_executor.core.values import brief

# A job may move to another machine, or go on with less memory. Any setting that is not named here counts.
_FREE_TO_CHANGE = (
    "runner",
    "device",
    "max_num_seqs",
    "max_num_batched_tokens",
    "kv_cache_tokens",
    "gpu_memory_utilization",
    "prefix_caching",
    "truncate",
    "warmup",
    "tensor_parallel",
    "expert_parallel",
    "rank_timeout",
    "speculation",
)
# Results on users' disks hold checksums that were made with these, and would not resume after a change.
_MODEL_FILES = ("*config.json", "tokenizer.*", "chat_template.*", "model_executor.json")
_BLOCKS = 256
_BLOCK_BYTES = 64 * 1024
_LONGEST_TEXT = 40


class Provenance:
    def __init__(self, settings: Settings, system: str | None, raw: bool) -> None:
        self._settings = settings
        defaults = vars(Settings(settings.model))  # Left out, so that a release may add a setting.
        chosen = {name: value for name, value in vars(settings).items() if value != defaults[name]}
        chosen |= settings.sampling.given()
        chosen |= {"system": system, "raw": raw or None}
        self._choices = {
            name: _short(value)
            for name, value in chosen.items()
            if value is not None and name != "sampling" and name not in _FREE_TO_CHANGE
        }

    @cached_property
    def record(self) -> dict[str, Any]:
        """A result's `made_with`. It downloads a hub model's weights, if the runner has not."""
        return {"model": _model_checksum(self._settings), **self._choices}

    def difference(self, earlier: Mapping[str, Any]) -> str | None:
        """In what an earlier result's `made_with` differs, as words to follow "made with"."""
        for name in {**earlier, **self._choices}:
            if name != "model" and earlier.get(name) != self._choices.get(name):
                return f"{_spelt(name, earlier)}, but this command has {_spelt(name, self._choices)}"
        if earlier.get("model") != self.record["model"]:
            return f"another model than {self._settings.model} is now"
        return None


def _spelt(name: str, choices: Mapping[str, Any]) -> str:
    return f"{brief(name)} set to {brief(choices[name])}" if name in choices else f"{brief(name)} not set"


def _short(value: Any) -> Any:
    """The value, or a checksum in place of one that would swell every result."""
    if isinstance(value, int | float) or (isinstance(value, str) and len(value) <= _LONGEST_TEXT):
        return value
    return f"#{zlib.crc32(json.dumps(value).encode()):08x}"


def _model_checksum(settings: Settings) -> str:
    """Of the content, not the name: a folder may be moved or downloaded again, and a trainer may save over it."""
    from model_executor.loaders.checkpoint import Checkpoint

    checkpoint = Checkpoint.of(settings)
    paths = sorted(path for pattern in _MODEL_FILES for path in checkpoint.folder.glob(pattern))
    if settings.weights != "random":
        paths += checkpoint.tensors().files
    checksum = 0
    for path in filter(Path.is_file, paths):
        checksum = _sampled_checksum(path, checksum)
    for adapter in checkpoint.find_adapters(settings).values():
        checksum = zlib.crc32(json.dumps(adapter.config).encode(), checksum)
        checksum = _sampled_checksum(adapter.path, checksum)
    return f"#{checksum:08x}"


def _sampled_checksum(path: Path, checksum: int) -> int:
    """Reads a small file whole, and of a large one blocks that are spread evenly."""
    size = path.stat().st_size
    with path.open("rb") as file:
        for start in range(0, size, max(size // _BLOCKS, _BLOCK_BYTES)):
            file.seek(start)
            checksum = zlib.crc32(file.read(_BLOCK_BYTES), checksum)
    return checksum
