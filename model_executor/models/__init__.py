"""The built-in models. Importing this package registers them."""

from model_executor.models import bert, ernie4_5, ernie4_5_vl, granite_moe, idefics3, llama, qwen2, qwen3  # noqa: F401
from model_executor.models.base import CausalLM, Model
from model_executor.processors.base import Processor
from model_executor.types.model_config import ModelConfig
from model_executor.types.prompt import ModelInputs, Span

__all__ = ["CausalLM", "Model", "ModelConfig", "ModelInputs", "Processor", "Span"]
