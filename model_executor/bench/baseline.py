"""transformers on the workloads: the accuracy check's truth, and a baseline to time."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from model_executor.bench.sessions import time_transformers_sessions
from model_executor.bench.timing import time_workload
from model_executor.bench.workloads import SESSIONS, WORKLOADS, Workload
from model_executor.config.settings import Settings
from model_executor.core.errors import ConfigError
from model_executor.core.model_config import ModelConfig
from model_executor.core.params import SamplingParams
from model_executor.core.prompt import Prompt
from model_executor.testing.reference import generating_class, reference_inputs, transformers_config


@torch.no_grad()
def random_model(config: Any, dtype: torch.dtype, device: torch.device) -> Any:
    """Matrices N(0, 0.02), norms 1 and biases 0. transformers itself would leave some routers at zero."""
    with device:
        model = generating_class(config).from_config(config, dtype=dtype, trust_remote_code=False).eval()
    generator = torch.Generator(device).manual_seed(0)
    for name, weight in model.named_parameters():
        if name.endswith("bias") or weight.dim() == 1:
            weight.fill_(0 if name.endswith("bias") else 1)
        else:
            weight.normal_(0, 0.02, generator=generator)
    return model


def model_inputs(model: Any, prompts: list[Prompt]) -> dict[str, Tensor]:
    given = vars(prompts[0])
    names = [name for name in ("pixel_values", "image_grid_thw", "image_position_ids") if given[name] is not None]
    pixels = {name: torch.cat([getattr(prompt, name) for prompt in prompts]) for name in names}
    return reference_inputs(model, [prompt.token_ids for prompt in prompts], pixels)


def time_transformers(
    settings: Settings, config: ModelConfig, names: list[str], dtype: torch.dtype, device: torch.device
) -> dict[str, float]:
    if ragged := [name for name in names if name in WORKLOADS and len(set(WORKLOADS[name].lengths())) > 1]:
        raise ConfigError(f"{ragged[0]} has no transformers baseline: its generate takes requests of one length.")
    theirs = transformers_config(config.raw)
    if settings.weights == "random":
        model = random_model(theirs, dtype, device)
    else:
        load = generating_class(theirs).from_pretrained
        model = load(settings.model, config=theirs, dtype=dtype, trust_remote_code=False).to(device)

    def generate(work: Workload, prompts: list[Prompt], params: list[SamplingParams]) -> None:
        count, at_once = params[0].max_new_tokens, work.clients or work.requests
        options = {**work.sampling, "do_sample": True, "min_p": None, "min_new_tokens": count, "max_new_tokens": count}
        for first in range(0, len(prompts), at_once):
            inputs = model_inputs(model, prompts[first : first + at_once])
            model.generate(**inputs, **options, attention_mask=torch.ones_like(inputs["input_ids"]))

    return {
        name: time_transformers_sessions(model, SESSIONS[name])
        if name in SESSIONS
        else time_workload(partial(generate, WORKLOADS[name]), name, config)["seconds"]
        for name in names
    }
