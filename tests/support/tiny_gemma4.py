"""Tiny Gemma 4 checkpoints, and comparisons with transformers."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers.models.gemma4.image_processing_pil_gemma4 import Gemma4ImageProcessorPil

from tests.support.dialects import DIALECTS
from tests.support.tiny import BASE, assert_rows_match, logprobs_of, randomize

START, END, IMAGE, VIDEO, AUDIO = range(256, 261)
SPECIAL = ["<|image>", "<image|>", "<|image|>", "<|video|>", "<|audio|>", "<s>", "</s>"]
IDS = {"boi_token_id": START, "eoi_token_id": END, "image_token_id": IMAGE}
IDS |= {"video_token_id": VIDEO, "audio_token_id": AUDIO}
TEXT = BASE | {
    "vocab_size": 272,
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "head_dim": 16,
    "global_head_dim": 32,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "sliding_window": 40,  # An image is longer.
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 3.0,
    "use_bidirectional_attention": "vision",
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 300.0},
    },
}
MOE = {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 3, "moe_intermediate_size": 24}
VISION = {"hidden_size": 48, "intermediate_size": 40, "num_hidden_layers": 2, "patch_size": 2, "standardize": True}
VISION |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 24, "position_embedding_size": 840}
PIXELS = {"patch_size": 2, "max_soft_tokens": 70}
# As Gemma's own does, it writes an image's placeholder without the markers.
_PARTS = "{% for p in m.content %}{{ '<|image|>' if p.type == 'image' else p.text }}{% endfor %}"
_CONTENT = "{% if m.content is string %}{{ m.content }}{% else %}" + _PARTS + "{% endif %}"


@torch.no_grad()
def save(folder, moe=False, tower=True, **changes):
    """Returns the transformers model that wrote it."""
    text = TEXT | (MOE if moe else {}) | changes
    config = transformers.Gemma4TextConfig(**text)
    if tower:
        config = transformers.Gemma4Config(text_config=config, vision_config=dict(VISION), **IDS)
    cls = transformers.AutoModelForImageTextToText if tower else transformers.AutoModelForCausalLM
    reference = randomize(cls.from_config(config, attn_implementation="eager"))
    for name, values in reference.state_dict().items():
        if name.endswith(("scale", "layer_scalar", "std_bias")):
            values.copy_(1 + 0.3 * (torch.arange(len(values)) + len(name)).sin())
        elif name.endswith("q_norm.weight"):  # Scores are not scaled, so each query would see only one key.
            values *= 0.3
    reference.save_pretrained(folder)
    Gemma4ImageProcessorPil(**PIXELS).save_pretrained(folder)
    _save_tokenizer(folder)
    return reference


def _save_tokenizer(folder):
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens([*SPECIAL, *DIALECTS["gemma4"].tokens])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    tokenizer.chat_template = DIALECTS["gemma4"].template.replace("{{ m.content }}", _CONTENT, 1)
    tokenizer.save_pretrained(folder)


def image_tensors(images, **settings):
    made = Gemma4ImageProcessorPil(**PIXELS | settings)(images, input_data_format="channels_last", return_tensors="pt")
    return {name: made[name] for name in ("pixel_values", "image_position_ids")}


def reference_inputs(ids, images):
    return {"mm_token_type_ids": (torch.tensor([ids]) == IMAGE).int(), **image_tensors(images)} if images else {}


def assert_matches(result, reference, images=(), tolerance=1e-3):
    """The answer must hold no placeholder, or transformers would fail."""
    prompt, output = result.prompt_token_ids, result.token_ids
    assert output, result.error
    expected = logprobs_of(reference, prompt + output, **reference_inputs(prompt + output, images))[:-1]
    assert_rows_match(result.logprobs, output, expected[len(prompt) - 1 :], tolerance)
    if result.prompt_logprobs is not None:
        assert_rows_match(result.prompt_logprobs[1:], prompt[1:], expected[: len(prompt) - 1], tolerance)
