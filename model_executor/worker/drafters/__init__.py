"""The drafters, and the choice of one by the `speculation` setting."""

from model_executor.core.errors import CheckpointError, ConfigError
from model_executor.core.registry import DRAFTERS
from model_executor.loaders.checkpoint import Checkpoint
from model_executor.loaders.mtp import find_head
from model_executor.models.eagle3 import is_eagle3
from model_executor.worker.drafters import draft_model, eagle3, mtp, ngram
from model_executor.worker.drafters.base import Drafter, Drafting, Fed, Limits, Source

__all__ = ["Drafter", "Drafting", "Fed", "Limits", "Source", "build_drafter", "draft_model", "eagle3", "mtp", "ngram"]


def build_drafter(source: Source) -> Drafter | None:
    """On the meta device. None without speculation."""
    wanted = source.settings.speculation
    if not wanted:
        return None
    if "generate" not in source.model.tasks:
        raise ConfigError("speculation is set, but this model does not generate. Leave it out.")
    method = _best_method(source) if wanted["method"] == "auto" else wanted["method"]
    cls = DRAFTERS[method]
    if not issubclass(cls, Drafter):
        raise ConfigError(f"{cls.__name__}, registered as {method!r}, must derive from Drafter.")
    if cls.takes_model and "model" not in wanted:
        raise ConfigError(f"speculation.method is {method}, which needs speculation.model: a folder or a hub id.")
    if "model" in wanted and not cls.takes_model:
        raise ConfigError(f"speculation.model is set, but the method {method} takes none. Leave it out.")
    try:
        return cls(source).eval()
    except CheckpointError as error:  # It speaks of config.json, and the model has one too.
        if not cls.takes_model:
            raise
        raise CheckpointError(f"speculation.model {wanted['model']}: {error}") from error


def _best_method(source: Source) -> str:
    if name := source.settings.speculation.get("model"):
        return "eagle3" if is_eagle3(Checkpoint(name).config) else "draft_model"
    return "ngram" if find_head(*source[:4]) is None else "mtp"
