"""LoRA adapters for tiny models: made by PEFT, or written by hand where that is not installed."""

import copy
import json
import warnings

import torch
from safetensors.torch import save_file

from model_executor import SamplingParams
from tests.support.tiny import assert_matches, token_ids

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
MLP = ["gate_proj", "up_proj", "down_proj"]
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
PARAMS = {"temperature": 0, "max_new_tokens": 5, "ignore_eos": True, "logprobs": 3, "prompt_logprobs": 3}


@torch.no_grad()
def by_peft(base, folder, seed=0, **options):
    """Saves a random adapter, and returns the PEFT model that wrote it."""
    import peft

    with warnings.catch_warnings(action="ignore"):
        model = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(**options))
        generator = torch.Generator().manual_seed(seed)
        for name, weight in model.named_parameters():
            if "lora_" in name:
                weight.normal_(0, 0.1, generator=generator)
        model.save_pretrained(folder, save_embedding_layers="auto" if options.get("target_modules") else False)
    return model.eval()


@torch.no_grad()
def by_hand(base, folder, rank, targets, seed=0):
    """Saves a random adapter in PEFT's format, and returns the base with it merged in. Experts are saved one by one."""
    merged, tensors, generator = copy.deepcopy(base), {}, torch.Generator().manual_seed(seed)

    def adapt(module, weight, names=("lora_A.weight", "lora_B.weight")):
        a, b = (
            torch.randn(*shape, generator=generator) / 10 for shape in [(rank, weight.shape[1]), (len(weight), rank)]
        )
        weight += 6 / rank * b @ a
        tensors.update({f"base_model.model.{module}.{name}": each for name, each in zip(names, (a, b), strict=True)})

    for name, weight in merged.named_parameters():
        module, _, own = name.rpartition(".")
        if weight.dim() == 3 and own.endswith("_proj") and "experts" in targets:
            parts = ["gate_proj", "up_proj"] if own == "gate_up_proj" else [own]
            for index, expert in enumerate(weight):
                for part, rows in zip(parts, expert.chunk(len(parts)), strict=True):
                    adapt(f"{module}.{index}.{part}", rows)
        elif own == "weight" and module.endswith("embed_tokens") and "embed_tokens" in targets:
            adapt(module, weight.T, ("lora_embedding_A", "lora_embedding_B"))
        elif own == "weight" and module.rpartition(".")[2] in targets:
            adapt(module, weight)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": 6}))
    return merged


def configure(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def assert_batch_matches(runner, references, tolerance=1e-3):
    """One batch, with a long and a short prompt for each adapter. `references` are by name, and None is the base."""
    names = [*references, *references]
    prompts = [token_ids(21 if index < len(references) else 1 + index % 3) for index in range(len(names))]
    results = runner.generate(prompts, [SamplingParams(adapter=name, **PARAMS) for name in names])
    for name, result in zip(names, results, strict=True):
        assert_matches(result, references[name], tolerance)
