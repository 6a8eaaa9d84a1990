"""Tiny random checkpoints that transformers builds and saves, and comparisons with what it computes."""

import random

import torch
import transformers

VOCAB = 256
BASE = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SCALED = {"rope_theta": 1e4, "original_max_position_embeddings": 128}
GLM = {"n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 24, "head_dim": 32}
LATENT = {"kv_lora_rank": 40, "q_lora_rank": 48, "qk_nope_head_dim": 24, "qk_rope_head_dim": 8, "v_head_dim": 20}
LATENT |= {"num_key_value_heads": 4, "n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 24}
QWEN2_MOE = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 24}
OLMOE = {"num_experts": 8, "num_experts_per_tok": 3, "intermediate_size": 24}
GEMMA = {"head_dim": 32, "sliding_window": 100}
GEMMA_ROPES = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e3},
}
FAMILIES = {
    "llama": ("LlamaConfig", {}),
    "llama-biases": ("LlamaConfig", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "llama3": ("LlamaConfig", {"rope_parameters": LLAMA3 | SCALED}),
    "llama-yarn": ("LlamaConfig", {"rope_parameters": {"rope_type": "yarn", "factor": 8.0} | SCALED}),
    "llama-linear": ("LlamaConfig", {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}}),
    "qwen2": ("Qwen2Config", {}),
    "qwen3": ("Qwen3Config", {"head_dim": 32}),
    "qwen3-moe": (
        "Qwen3MoeConfig",
        {
            "head_dim": 32,
            "num_experts": 8,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 24,
            "norm_topk_prob": True,
        },
    ),
    "qwen3-moe-sparse": (
        "Qwen3MoeConfig",
        {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 24, "mlp_only_layers": [1]},
    ),
    "ernie": ("Ernie4_5Config", {"head_dim": 32}),
    "ernie-moe": (
        "Ernie4_5_MoeConfig",
        {"moe_num_experts": 8, "moe_k": 2, "moe_intermediate_size": 24, "moe_num_shared_experts": 2},
    ),
    "granite-moe": (
        "GraniteMoeConfig",
        {
            "num_local_experts": 8,
            "num_experts_per_tok": 3,
            "embedding_multiplier": 3.0,
            "attention_multiplier": 0.1,
            "residual_multiplier": 0.6,
            "logits_scaling": 2.0,
        },
    ),
    "mistral": ("MistralConfig", {"head_dim": 32, "sliding_window": None}),
    "mixtral": ("MixtralConfig", {"sliding_window": 100}),
    "qwen2-moe": ("Qwen2MoeConfig", QWEN2_MOE | {"shared_expert_intermediate_size": 48}),
    "olmoe": ("OlmoeConfig", OLMOE),
    "gemma2": (
        "Gemma2Config",  # Of transformers' kinds of attention, only the eager one caps scores.
        GEMMA
        | {"query_pre_attn_scalar": 9, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}
        | {"attn_implementation": "eager"},
    ),
    "gemma3": (
        "Gemma3TextConfig",
        GEMMA | {"query_pre_attn_scalar": 60, "sliding_window_pattern": 2, "rope_parameters": GEMMA_ROPES},
    ),
    "gpt-oss": (
        "GptOssConfig",  # Its down_proj is square, as the published one is.
        {"head_dim": 16, "sliding_window": 100, "intermediate_size": 64, "attn_implementation": "eager"}
        | {"num_local_experts": 8, "num_experts_per_tok": 3}
        | {"rope_parameters": {"rope_type": "yarn", "factor": 8.0, "truncate": False} | SCALED},
    ),
    "deepseek-v3": (
        "DeepseekV3Config",
        LATENT
        | {"n_routed_experts": 16, "n_group": 4, "topk_group": 2, "first_k_dense_replace": 1}
        | {"rope_parameters": {"rope_type": "yarn", "factor": 8.0, "mscale": 1.0, "mscale_all_dim": 1.0} | SCALED},
    ),
    "glm4-moe-lite": (
        "Glm4MoeLiteConfig",  # The latents' norms do not take this epsilon.
        LATENT
        | {"v_head_dim": 32, "rms_norm_eps": 0.01, "rope_parameters": {"rope_type": "default", "rope_theta": 100.0}},
    ),
    "glm4-moe": (
        "Glm4MoeConfig",
        GLM | {"attention_bias": True, "use_qk_norm": True, "routed_scaling_factor": 2.5},
    ),
}


@torch.no_grad()
def randomize(model):
    """Biases start at 0 and norms at 1, where a loader that dropped them would pass."""
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        is_norm = weight.dim() == 1 and name.endswith("weight")
        weight.normal_(float(is_norm), 0.2 if is_norm else 0.1, generator=generator)
    for name, buffer in model.named_buffers():
        if name.endswith("correction_bias"):
            buffer.normal_(0, 0.1, generator=generator)
    return model.eval()


def build(family, **changes):
    config_class, fields = FAMILIES[family]
    config = getattr(transformers, config_class)(**BASE | fields | changes)
    return randomize(transformers.AutoModelForCausalLM.from_config(config))


def token_ids(length, seed=0):
    draw = random.Random(f"{length}/{seed}")
    return [draw.randrange(3, 240) for _ in range(length)]


@torch.no_grad()
def logprobs_of(reference, ids, **inputs):
    return reference(torch.tensor([ids]), **inputs).logits[0].float().log_softmax(-1)


def assert_rows_match(rows, tokens, expected, tolerance):
    """Each row holds its token and the top few, at the values in `expected` [positions, vocab]."""
    for row, token, truth in zip(rows, tokens, expected, strict=True):
        assert token in row and max(row.values()) > truth.max() - tolerance
        torch.testing.assert_close(torch.tensor(list(row.values())), truth[list(row)], rtol=0, atol=tolerance)


def assert_matches(result, reference, tolerance=1e-3):
    """A result with logprobs against the reference's, on the same tokens."""
    prompt, output = result.prompt_token_ids, result.token_ids
    assert output, result.error
    expected = logprobs_of(reference, prompt + output)[:-1]
    assert_rows_match(result.logprobs, output, expected[len(prompt) - 1 :], tolerance)
    if result.prompt_logprobs is not None:
        assert result.prompt_logprobs[0] is None
        assert_rows_match(result.prompt_logprobs[1:], prompt[1:], expected[: len(prompt) - 1], tolerance)
