"""A small, fast, exact inference engine for dense and mixture-of-experts models."""

import gc
import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from model_executor.core.errors import (
    CacheFullError,
    CheckpointError,
    ConfigError,
    ModelExecutorError,
    RankError,
    RequestError,
    UnavailableError,
)
from model_executor.core.params import PoolingParams, SamplingParams
from model_executor.core.prompt import Prompt
from model_executor.core.registry import (
    register_drafter,
    register_format,
    register_layer,
    register_model,
    register_scheme,
)

if TYPE_CHECKING:
    from model_executor.api.async_runner import AsyncRunner
    from model_executor.api.runner import Runner
    from model_executor.server.hosting import serve

__version__ = "0.2.0"

__all__ = [
    "AsyncRunner",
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
    "UnavailableError",
    "register_drafter",
    "register_format",
    "register_layer",
    "register_model",
    "register_scheme",
    "serve",
]

_LAZY = {
    "AsyncRunner": "model_executor.api.async_runner",
    "Runner": "model_executor.api.runner",
    "serve": "model_executor.server.hosting",
}


def __getattr__(name: str) -> Any:
    """`Runner` brings in torch, which takes seconds that `--help` should not."""
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(_import(_LAZY[name]), name)


def _import(module: str) -> Any:
    """Importing torch makes objects that all stay. The collector would spend a fifth of the time going over them."""
    if "torch" in sys.modules or not gc.isenabled():
        return import_module(module)
    gc.disable()
    try:
        return import_module(module)
    finally:
        gc.freeze()
        gc.unfreeze()  # The pair moves them to the oldest generation, unexamined.
        gc.enable()
