"""What sets each text family apart: its options, its layouts and its full size, and all that the engine adds."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file

from model_executor import CheckpointError, SamplingParams
from model_executor.config.settings import load_settings
from model_executor.loaders.build import build_model
from model_executor.loaders.checkpoint import Checkpoint
from model_executor.testing import check_model
from model_executor.weights.packed_weight import count_weights
from tests.support.exporting import answer, exported
from tests.support.serving import ROOT
from tests.support.tiny import assert_matches, token_ids
from tests.support.tiny_text import copy_of

SCORED = SamplingParams(seed=1, max_new_tokens=6, ignore_eos=True, logprobs=5, prompt_logprobs=5)
LATENT = ["deepseek-v3", "glm4-moe-lite"]
MOE = ["mixtral", "qwen2-moe", "olmoe", "glm4-moe", *LATENT]
FAMILIES = ["mistral", "gemma2", "gemma3", "gpt-oss", *MOE]
OPTIONS = [
    ("mistral", {"sliding_window": 20}),
    ("gemma2", {"sliding_window": 20, "attention_bias": True}),
    ("gemma3", {"sliding_window": 20, "final_logit_softcapping": 3.0, "tie_word_embeddings": False}),
    ("gpt-oss", {"sliding_window": 20}),
    ("mixtral", {"hidden_act": "gelu", "sliding_window": None}),
    ("qwen2-moe", {"norm_topk_prob": True, "qkv_bias": False, "shared_expert_intermediate_size": 40}),
    ("qwen2-moe", {"decoder_sparse_step": 2, "use_sliding_window": True, "sliding_window": 20}),
    ("olmoe", {"clip_qkv": 0.7, "attention_bias": True, "norm_topk_prob": True}),
    ("glm4-moe", {"n_group": 4, "topk_group": 2, "use_qk_norm": False}),
    ("glm4-moe", {"norm_topk_prob": False, "first_k_dense_replace": 2, "n_shared_experts": 2}),
    ("deepseek-v3", {"q_lora_rank": None, "attention_bias": True, "rope_interleave": False, "v_head_dim": 48}),
    ("glm4-moe-lite", {"attention_bias": True}),
]
PARAMETERS = {
    "mistral-7b": 7_248_023_552,
    "mixtral-8x7b": 46_702_792_704,
    "qwen1.5-moe-a2.7b": 14_315_784_192,
    "olmoe-1b-7b": 6_919_161_856,
    "glm-4.5-air": 106_852_251_264,  # with 5,760 router biases
    "glm-4.7-flash": 29_943_393_920,  # with 2,944
    "deepseek-v3": 671_026_419_200,  # with 14,848
    "gemma-2-9b": 9_241_705_984,
    "gemma-3-4b": 3_880_263_168,  # without its tower
}


@pytest.mark.parametrize("family, options", OPTIONS)
def test_options(family, options, saved, start, device):
    folder, reference = saved(family, **options)
    runner = start(folder, device=device, max_num_batched_tokens=23, warmup=True)
    for result in runner.generate([token_ids(3), token_ids(60)], SCORED):
        assert_matches(result, reference)


@pytest.mark.parametrize("family", MOE)
def test_experts_one_by_one_and_stacked(family, saved, start, tmp_path):
    """The other tests load the first, which is how they are published."""
    folder, reference = saved(family)
    reference.save_pretrained(tmp_path, save_original_format=False)
    assert any(".experts.0." in key for key in load_file(folder / "model.safetensors"))
    assert "model.layers.1.mlp.experts.gate_up_proj" in load_file(tmp_path / "model.safetensors")
    assert_matches(start(tmp_path).generate(token_ids(30), SCORED)[0], reference)


def test_a_mistral_config_without_a_window_has_one_of_4096(saved, start, tmp_path):
    folder = copy_of(saved("mistral")[0], tmp_path, sliding_window=..., max_position_embeddings=8192)
    assert start(folder).model.config.windows == (4096,) * 3


def test_glm_skips_its_draft_head_and_no_other_layer(saved, start):
    folder, reference = saved("glm4-moe")
    weights = reference.state_dict() | {"model.layers.3.eh_proj.weight": torch.ones(64, 128)}
    assert_matches(start(folder, state_dict=weights).generate(token_ids(30), SCORED)[0], reference)
    with pytest.raises(CheckpointError, match=r"holds model\.layers\.30\.eh_proj"):
        start(folder, state_dict=weights | {"model.layers.30.eh_proj.weight": torch.ones(64, 128)})


def test_glm_keeps_its_correction_bias_in_float32(saved, start):
    folder, reference = saved("glm4-moe")
    bias = start(folder, dtype="bfloat16").model.layers[1].mlp.gate.bias
    assert bias[0].equal(reference.model.layers[1].mlp.gate.e_score_correction_bias)


@pytest.mark.parametrize(
    "shape", [pytest.param(shape, marks=[pytest.mark.slow] * (shape == "deepseek-v3")) for shape in PARAMETERS]
)
def test_the_full_size_has_transformers_parameters(shape):
    settings = load_settings(ROOT / "configs" / "shapes" / f"{shape}.yaml", {})
    ours = build_model(settings, Checkpoint(settings.model))
    if ours.config.tied_head:
        ours.tie_head()
    config = transformers.AutoConfig.from_pretrained(settings.model).get_text_config()
    with torch.device("meta"):
        theirs = transformers.AutoModelForCausalLM.from_config(config)
    stored = set(theirs.state_dict(keep_vars=True).values())  # a tied head once
    assert count_weights(ours) == sum(weight.numel() for weight in stored) == PARAMETERS[shape]


@pytest.mark.parametrize("family", FAMILIES)
def test_pooling_and_sessions(family, saved, start, device):
    folder, reference = saved(family)
    runner, ids = start(folder, device=device), token_ids(40)
    hidden = reference.model(torch.tensor([ids])).last_hidden_state[0].detach()
    assert (runner.embed(ids)[0] - hidden[-1] / hidden[-1].norm()).abs().max() < 1e-4
    with runner.session() as session:
        rows = torch.cat([session.step(token_ids=ids[:-1]).cpu(), session.step(token_ids=ids[-1:]).cpu()])
    assert (rows - hidden).abs().max() < 1e-3


@pytest.mark.parametrize("family", FAMILIES)
def test_check(family, saved, device):
    places = [finding.place for finding in check_model(saved(family)[0], weights="random", device=device)]
    assert places[-1] == "decoding"
    assert ("layer 2 expert choices" in places) == (family in (*MOE, "gpt-oss"))


@pytest.mark.parametrize("family", FAMILIES)
def test_quantised_and_exported(family, saved, start, tmp_path):
    folder, reference = saved(family)
    runner = start(folder, quantization="int8")
    assert_matches(runner.generate(token_ids(1), SamplingParams(max_new_tokens=1, logprobs=5))[0], reference, 0.1)
    assert answer(start(exported(folder, tmp_path / "out", quantization="int8"))) == answer(runner)


@pytest.mark.slow
@pytest.mark.parametrize("family", [name for name in FAMILIES if name not in LATENT])
def test_a_static_export(family, saved, tmp_path):
    folder, reference = saved(family)
    program = torch.export.load(exported(folder, tmp_path / "out", "--static") / "static.pt2")
    ids = torch.tensor(token_ids(120))
    empty = torch.zeros(3, 0, 2, json.loads((folder / "config.json").read_text()).get("head_dim") or 16)
    logits, _, _ = program.module()(ids, empty, empty)
    assert (logits - reference(ids[None]).logits[0]).abs().max() < 1e-3


@pytest.mark.parametrize(
    "family, ranks, whole_experts",
    [
        ("olmoe", 2, True),
        pytest.param("olmoe", 4, False, marks=pytest.mark.slow),  # Each KV head is on two ranks.
        *(pytest.param(family, 2, False, marks=pytest.mark.slow) for family in FAMILIES),
        *(pytest.param(family, 2, True, marks=pytest.mark.slow) for family in MOE if family != "olmoe"),
    ],
)
def test_several_ranks(family, ranks, whole_experts, saved, start):
    folder, reference = saved(family)
    runner = start(folder, tensor_parallel=ranks, expert_parallel=whole_experts, max_num_batched_tokens=23)
    assert runner.model.layers[0].self_attn.heads == 4 // ranks
    assert_matches(runner.generate(token_ids(50), SCORED)[0], reference)
