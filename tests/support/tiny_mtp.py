"""Tiny checkpoints with a multi-token prediction head, under the names that each family publishes."""

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support import tiny, tiny_delta

# The names of enorm, hnorm, the projection, the layer and the last norm, and the model's layer that is of its kind.
_ERNIE = "mtp_emb_norm.0 mtp_hidden_norm.0 mtp_linear_proj.0 mtp_block.0"
_QWEN = "pre_fc_norm_embedding pre_fc_norm_hidden fc layers.0 norm"
_GLM = "3.enorm 3.hnorm 3.eh_proj 3 3.shared_head.norm"
LAYOUTS = {
    "ernie-moe": ("model.", _ERNIE, 0),
    "qwen3.5": ("mtp.", _QWEN, 1),
    "qwen3.5-moe": ("mtp.", _QWEN, 1),
    "qwen3-next": ("mtp.", _QWEN, 1),
    "glm4-moe": ("model.layers.", _GLM, 2),
    "glm4-moe-lite": ("model.layers.", _GLM, 2),
    "deepseek-v3": ("model.layers.", _GLM, 2),
}


def save(family, folder):
    if family in tiny_delta.FAMILIES:  # transformers takes the head's kind of norm from the last layer.
        model = tiny_delta.build(family, layer_types=["linear_attention", "full_attention", "full_attention"])
    else:
        model = tiny.build(family)
    model.save_pretrained(folder)
    add_head(family, folder)
    return folder


def add_head(family, folder):
    prefix, names, like = LAYOUTS[family]
    enorm, hnorm, projection, layer, *norm = (prefix + name for name in names.split())
    tensors, generator = load_file(folder / "model.safetensors"), torch.Generator().manual_seed(1)
    own = f"layers.{like}."
    shapes = {f"{layer}.{key.partition(own)[2]}": each.shape for key, each in tensors.items() if own in key}
    shapes |= {f"{name}.weight": (64,) for name in (enorm, hnorm, *norm)} | {f"{projection}.weight": (64, 128)}
    if prefix == "model.layers.":  # Copies that nobody reads.
        shapes |= {f"{layer}.{name}.weight": (tiny.VOCAB, 64) for name in ("embed_tokens", "shared_head.head")}
    for name, shape in shapes.items():
        tensors[name] = torch.randn(shape, generator=generator) * 0.1 + ("norm" in name)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def reference(family, folder):
    """transformers' model, and its head."""
    from transformers.modeling_layers import MtpModel

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    model.config.num_mtp_layers = 1
    if family in tiny_delta.FAMILIES:
        model.config.mtp_layer_types = ["full_attention"]
    elif family != "ernie-moe":
        model._keys_to_ignore_on_load_unexpected = [r"model\.layers\.3.*"]
        model.config.mtp_mlp_layer_types = ["sparse"]
    return model, MtpModel.from_pretrained(model)


@torch.no_grad()
def two_drafts(model, head, ids):
    """The logits [2, vocab] after `ids`. For the second, the head is fed its own output and its first draft."""
    hidden, logits = model.model(torch.tensor([ids[:-1]])).last_hidden_state, []
    for _ in range(2):
        positions = torch.arange(1, len(ids))[None]
        if model.config.model_type.startswith("qwen3_5"):
            positions = positions[None]
        last = head.forward_layer(0, hidden, positions, None, input_ids=torch.tensor([ids[1:]]))[:, -1:]
        logits.append(head.shared_head(last)[0, 0])
        hidden, ids = torch.cat([hidden, last], 1), [*ids, int(logits[-1].argmax())]
    return torch.stack(logits)
