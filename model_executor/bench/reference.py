"""The same model in transformers: the accuracy check's truth, and a baseline to time."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import torch
import transformers
from torch import Tensor

from model_executor.types.prompt import Prompt


def transformers_config(raw: Mapping[str, Any], layers: int | None = None) -> Any:
    """`raw` is `ModelConfig.raw`. Given `layers`, the decoder and any vision tower are cut to so many."""
    raw = copy.deepcopy(dict(raw))
    if layers is not None:
        text = raw.get("text_config") or raw
        text["num_hidden_layers"] = layers = min(layers, text["num_hidden_layers"])
        for key in ("layer_types", "mlp_layer_types"):
            if text.get(key):
                text[key] = text[key][:layers]
        if "depth" in raw.get("vision_config", ()):
            raw["vision_config"]["depth"] = min(layers, raw["vision_config"]["depth"])
    return transformers.CONFIG_MAPPING[raw["model_type"]](**raw)


def auto_class(config: Any) -> Any:
    has_vision = hasattr(config, "vision_config")
    return transformers.AutoModelForImageTextToText if has_vision else transformers.AutoModelForCausalLM


@torch.no_grad()
def random_model(config: Any, dtype: torch.dtype, device: torch.device) -> Any:
    """Matrices N(0, 0.02), norms 1 and biases 0. transformers itself would leave some routers at zero."""
    with device:
        model = auto_class(config).from_config(config, dtype=dtype).eval()
    generator = torch.Generator(device).manual_seed(0)
    for name, weight in model.named_parameters():
        if name.endswith("bias") or weight.dim() == 1:
            weight.fill_(0 if name.endswith("bias") else 1)
        else:
            weight.normal_(0, 0.02, generator=generator)
    return model


def model_inputs(model: Any, prompts: list[Prompt]) -> dict[str, Tensor]:
    """Prompts of one length, as transformers takes them."""
    ids = torch.tensor([prompt.token_ids for prompt in prompts], device=model.device)
    if prompts[0].pixel_values is None:
        return {"input_ids": ids}
    # A generated token is text, even if it happens to be one of the image's ids.
    config, ends = model.config, (ids == model.config.image_end_token_id).int().argmax(1, keepdim=True)
    in_image = torch.arange(ids.shape[1], device=ids.device) <= ends
    patches = (ids == config.image_token_id) & in_image
    markers = ((ids == config.image_start_token_id) | (ids == config.image_end_token_id)) & in_image
    return {
        "input_ids": ids,
        "mm_token_type_ids": patches.int(),
        "moe_mm_token_type_ids": (patches | markers).int(),
        **{
            name: torch.cat([getattr(prompt, name) for prompt in prompts]).to(model.device)
            for name in ("pixel_values", "image_grid_thw")
        },
    }
