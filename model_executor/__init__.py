"""A small, fast, exact inference engine for dense and mixture-of-experts models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from model_executor.registry import register_layer, register_model, register_scheme
from model_executor.types.errors import (
    CacheFullError,
    CheckpointError,
    ConfigError,
    ModelExecutorError,
    RankError,
    RequestError,
    TruncationWarning,
)
from model_executor.types.params import PoolingParams, SamplingParams
from model_executor.types.prompt import Prompt

if TYPE_CHECKING:
    from model_executor.engine.api import Runner
    from model_executor.server.hosting import serve

__all__ = [
    "CacheFullError",
    "CheckpointError",
    "ConfigError",
    "ModelExecutorError",
    "PoolingParams",
    "Prompt",
    "RankError",
    "RequestError",
    "Runner",
    "SamplingParams",
    "TruncationWarning",
    "register_layer",
    "register_model",
    "register_scheme",
    "serve",
]


def __getattr__(name: str) -> Any:
    """`Runner` brings in torch, which takes seconds that `--help` should not."""
    if name == "Runner":
        return import_module("model_executor.engine.api").Runner
    if name == "serve":
        return import_module("model_executor.server.hosting").serve
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
