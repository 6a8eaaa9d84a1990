"""Times a workload whose requests take turns among several LoRA adapters."""

import json
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from model_executor.api.runner import Runner
from model_executor.bench.timing import kernel_profile, send, time_workload
from model_executor.bench.workloads import WORKLOADS, requests
from model_executor.core.errors import ConfigError
from model_executor.core.params import SamplingParams
from model_executor.core.prompt import Prompt
from model_executor.loaders.peft_files import ADAPTER_WEIGHTS
from model_executor.loaders.weight_files import ADAPTER_CONFIG
from model_executor.weights.slots import slots_of

ADAPTERS = 8
RANK = 16
_TARGETS = tuple(f"self_attn.{letter}_proj.weight" for letter in "qkvo")


def time_adapters(runner: Runner, name: str, profile: bool) -> dict[str, Any]:
    """The adapters are random, on attention. They are removed afterwards."""
    adapters = [f"bench-{index}" for index in range(ADAPTERS)]
    shapes = {key: slot.shape for key, slot in slots_of(runner.model).items() if key.endswith(_TARGETS)}
    if not shapes:
        raise ConfigError("The adapters' workload needs a model with q_proj, k_proj, v_proj or o_proj.")
    with tempfile.TemporaryDirectory() as folder:
        for seed, adapter in enumerate(adapters):
            _write_adapter(Path(folder), shapes, seed)
            runner.add_adapter(adapter, folder)

    def generate(prompts: list[Prompt], params: list[SamplingParams]) -> None:
        in_turn = [replace(each, adapter=adapters[index % ADAPTERS]) for index, each in enumerate(params)]
        send(runner, WORKLOADS[name], prompts, in_turn)

    config = runner.model.config
    row = time_workload(generate, name, config)
    if profile:
        row["profile"] = kernel_profile(lambda: generate(*requests(name, -1, config)))
    for adapter in adapters:
        runner.remove_adapter(adapter)
    return row


def _write_adapter(folder: Path, shapes: dict[str, tuple[int, ...]], seed: int) -> None:
    generator = torch.Generator().manual_seed(seed)
    tensors = {}
    for key, (outputs, inputs) in shapes.items():
        module = f"base_model.model.model.{key.removesuffix('.weight')}"
        tensors[f"{module}.lora_A.weight"] = 0.02 * torch.randn(RANK, inputs, generator=generator)
        tensors[f"{module}.lora_B.weight"] = 0.02 * torch.randn(outputs, RANK, generator=generator)
    save_file(tensors, folder / ADAPTER_WEIGHTS)
    (folder / ADAPTER_CONFIG).write_text(json.dumps({"peft_type": "LORA", "r": RANK, "lora_alpha": RANK}))
