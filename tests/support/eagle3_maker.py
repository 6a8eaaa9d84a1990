"""Writes tests/data/eagle3: a tiny model, EAGLE-3 heads for it, and their logits by `speculators` 0.9.0.

Install that and `hs-connectors` with --no-deps, then `datasets`, `loguru` and `pydantic-settings`, and run
`TORCHDYNAMO_DISABLE=1 python -m tests.support.eagle3_maker`.
"""

import json
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

from tests.support import tiny

FOLDER = Path(__file__).parents[1] / "data/eagle3"
SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
PROMPT, NEW_TOKENS, DRAFT_VOCAB = tiny.token_ids(20), 6, 40
HEADS = {
    "flat": ("llama", {}),
    "nested": ("llama", {"norm_before_residual": True, "norm_before_fc": True}),
    "qwen3": ("qwen3", {"fc_norm": True, "norm_output": True, "eagle_aux_hidden_state_layer_ids": [0, 5]}),
}


def rounded(module):
    """So that it can be stored in half the bytes."""
    for weight in tiny.randomize(module).parameters():
        weight.copy_((weight * (3 if weight.dim() > 1 else 1)).bfloat16())
    return module


def logits_of(head, features, ids):
    """The last row's, where `ids` has one more token than `features` has rows for each draft."""
    rows, steps, seen = len(features), len(ids) - len(features), []
    hook = head.lm_head.register_forward_hook(lambda *call: seen.append(call[2][0, rows - 1]))
    padded = torch.cat([features, features[: steps - 1]])
    head(padded[None], torch.tensor([ids[1:]]), torch.zeros(1, len(padded), dtype=torch.long), ttt_steps=steps)
    hook.remove()
    return seen[-1]


def write(name, target, ids, streams):
    from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig

    family, options = HEADS[name]
    layer = transformers.AutoConfig.for_model(family, **tiny.BASE | SIZES | {"num_hidden_layers": 1})
    layer._attn_implementation = "eager"
    config = Eagle3SpeculatorConfig(transformer_layer_config=layer, draft_vocab_size=DRAFT_VOCAB, **options)
    head = rounded(Eagle3DraftModel(config))
    known = torch.randperm(tiny.VOCAB, generator=torch.Generator().manual_seed(0))[:DRAFT_VOCAB].sort().values
    head.d2t.copy_(known - torch.arange(DRAFT_VOCAB))
    head.t2d[known] = True
    tensors = {key: each for key, each in head.state_dict().items() if not key.startswith("verifier_")}
    fields = json.loads(config.to_json_string())
    if name == "flat":  # as the authors of EAGLE publish them
        head.embed_tokens.weight.copy_(target.model.embed_tokens.weight)
        tensors = {key.replace("layers.0", "midlayer"): each for key, each in tensors.items() if "embed" not in key}
        fields = layer.to_diff_dict() | {"architectures": ["LlamaForCausalLMEagle3"], "draft_vocab_size": DRAFT_VOCAB}
    (FOLDER / name).mkdir(exist_ok=True)
    (FOLDER / name / "config.json").write_text(json.dumps(fields, indent=2) + "\n")
    stored = {key: each.bfloat16() if each.is_floating_point() else each for key, each in tensors.items()}
    save_file(stored, FOLDER / name / "model.safetensors")

    features = torch.cat([streams[tap][0] for tap in options.get("eagle_aux_hidden_state_layer_ids", (2, 3, 4))], 1)
    logits = torch.full((NEW_TOKENS, 2, tiny.VOCAB), -torch.inf)
    for index, rows in enumerate(range(len(PROMPT), len(ids))):
        logits[index, 0, known] = logits_of(head, features[:rows], ids[: rows + 1])
        logits[index, 1, known] = logits_of(head, features[:rows], [*ids[: rows + 1], int(logits[index, 0].argmax())])
    return logits


@torch.no_grad()
def main():
    target, ids = rounded(tiny.build("llama", num_hidden_layers=7, **SIZES)), list(PROMPT)
    for _ in range(NEW_TOKENS):
        ids.append(int(tiny.logprobs_of(target, ids)[-1].argmax()))
    streams = target(torch.tensor([ids]), output_hidden_states=True).hidden_states
    FOLDER.mkdir(exist_ok=True)
    save_file({name: write(name, target, ids, streams) for name in HEADS}, FOLDER / "logits.safetensors")
    target.bfloat16().save_pretrained(FOLDER / "target")


if __name__ == "__main__":
    main()
