"""The built-in models. Importing this package registers them."""

from model_executor.core.model_config import ModelConfig
from model_executor.core.prompt import ModelInputs, Span
from model_executor.media.checks import Room, media_sources, pixel_tensor
from model_executor.media.layout import Placeholders, lay_out
from model_executor.media.patches import Patches
from model_executor.media.processor import Processor
from model_executor.models import (  # noqa: F401
    bert,
    deepseek_v3,
    distilbert,
    ernie4_5,
    ernie4_5_vl,
    gemma,
    gemma4,
    glm4_moe,
    gpt_oss,
    granite_moe,
    idefics3,
    llama,
    mistral,
    modernbert,
    mpnet,
    olmoe,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_next,
    qwen3_vl,
    roberta,
)
from model_executor.models.base import CausalLM, Model

__all__ = [
    "CausalLM",
    "Model",
    "ModelConfig",
    "ModelInputs",
    "Patches",
    "Placeholders",
    "Processor",
    "Room",
    "Span",
    "lay_out",
    "media_sources",
    "pixel_tensor",
]
