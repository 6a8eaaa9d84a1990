"""After warm-up nothing is compiled or captured, and the peak does not rise, in any family."""

import contextlib
import random
import sys
from dataclasses import replace

import pytest
import torch

from model_executor import PoolingParams, Prompt, SamplingParams
from model_executor.kernels import decode_attention, launch
from model_executor.kernels.backend import Kernel
from tests.support import tiny, tiny_delta, tiny_gemma4, tiny_qwen_vl, tiny_vl
from tests.support.tiny import token_ids
from tests.support.tiny_pooling import save_bert, words

SEEDED = SamplingParams(seed=1, max_new_tokens=8, ignore_eos=True, logprobs=2)
PENALTIES = {"repetition_penalty": 1.2, "frequency_penalty": 0.5, "presence_penalty": 0.5}
OPTIONS = [
    {"temperature": 0},
    {"temperature": 0.7, "seed": 3},
    {"top_k": 5},
    {"top_p": 0.9, "min_p": 0.05, **PENALTIES},
    {"logprobs": 20, "prompt_logprobs": 20},
    {"logprobs": 0, "logit_bias": {5: 2.0}, "min_new_tokens": 1},
    {"return_hidden_states": True, "logits_processor": lambda _, logits: logits * 2},
]
POOLINGS = [
    PoolingParams(task="token_embed", normalize=True),
    *(PoolingParams(pooling=m) for m in ("mean", "last", "cls")),
]
FAMILIES = [
    *("llama", "qwen2", "qwen3", "qwen3-moe", "ernie", "ernie-moe", "granite-moe", "mistral", "mixtral", "qwen2-moe"),
    *("olmoe", "glm4-moe", "gemma2", "gemma3", "gpt-oss", "deepseek-v3", "glm4-moe-lite", "qwen3-next"),
    *("qwen3.5-moe", "qwen3-vl-moe", "gemma4-moe"),
]


def forget_kernels():
    """A variant that an earlier test has loaded would hide that the warm-up lacks it."""
    import triton

    launch._launched.clear()
    for name, module in list(sys.modules.items()):
        if name.startswith("model_executor.kernels."):
            for kernel in vars(module).values():
                if isinstance(kernel, triton.JITFunction):
                    kernel.device_caches.clear()


@contextlib.contextmanager
def no_surprises(start, folder, monkeypatch, **settings):
    """A warm runner on the GPU. Within the block it must compile nothing, capture nothing and keep to its plan."""
    import triton

    compiled, captured, begin = [], [], torch.cuda.CUDAGraph.capture_begin
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **found: compiled.append(found["repr"]))
    monkeypatch.setattr(torch.cuda.CUDAGraph, "capture_begin", lambda *a, **k: captured.append(1) or begin(*a, **k))
    forget_kernels()
    runner = start(folder, device="cuda", dtype="bfloat16", warmup=True, **settings)
    assert compiled and (captured or "generate" not in runner.tasks), "The counters do not count."
    compiled.clear()
    captured.clear()
    torch.cuda.reset_peak_memory_stats()
    yield runner
    assert (compiled, captured) == ([], [])
    plan, measured = runner.planned_memory, max(run.peak_memory for run in runner.warmup_report)
    assert torch.cuda.max_memory_allocated() <= plan.peak <= measured + (65 << 20)


def patches(grids):
    return lambda draw, length: tiny_vl.prompt(
        1, *draw.choices(grids, k=draw.randint(1, 3)), length, seed=draw.randrange(99)
    )


def send_a_mix(runner, *, rounds, lengths, counts, with_images):
    draw, hidden = random.Random(0), runner.session().step(token_ids=[5])

    def prompt():
        length, kind = draw.choice(lengths), draw.random()
        if kind < 0.25 and with_images:
            return with_images(draw, length)
        return Prompt(embeds=hidden.expand(length, -1)) if kind < 0.35 else token_ids(length, draw.randrange(4))

    def options():
        return SamplingParams(max_new_tokens=draw.randint(1, 6), **draw.choice(OPTIONS))

    for turn in range(rounds):
        count = counts[turn % len(counts)]
        background = runner.stream(prompt(), SEEDED)
        next(background)
        runner.pool([prompt() for _ in range(count)], draw.choices(POOLINGS, k=count))
        sessions = [runner.session() for _ in range(count)]
        runner.step(sessions, embeds=[hidden.expand(draw.choice(lengths[:4]), -1) for _ in sessions])
        runner.step([*sessions[1:], sessions[0].fork()], token_ids=[[5]] * count)
        results = runner.generate([prompt() for _ in range(count)], [options() for _ in range(count)])
        assert [result.error for result in results] == [None] * count


@pytest.fixture
def variants(monkeypatch):
    """The kernel variants that a GPU would need for what runs on the CPU, told apart as Triton does."""
    pytest.importorskip("triton")
    seen = set()

    def describe(value, specialised):
        if isinstance(value, torch.Tensor):
            return value.dtype, value.data_ptr() % 16 == 0
        return (value == 1, value % 16 == 0) if type(value) is int and specialised else type(value)

    def record(kernel, grid, *arguments, **constants):
        exempt = getattr(kernel, "kwargs", vars(kernel)).get("do_not_specialize") or ()
        named = zip(kernel.arg_names, arguments, strict=False)
        seen.add(
            (kernel.fn.__name__, *(describe(value, name not in exempt) for name, value in named), *constants.items())
        )

    def both(kernel, *arguments, **keywords):
        kernel.triton(*arguments, **keywords)
        return kernel.reference(*arguments, **keywords)

    for name, module in list(sys.modules.items()):
        if name.startswith("model_executor.kernels.") and hasattr(module, "launch"):
            monkeypatch.setattr(module, "launch", record)
    monkeypatch.setattr(Kernel, "__call__", both)
    return seen


@pytest.mark.parametrize("budget", [100, 21])
def test_warmup_reaches_every_kernel_variant(budget, variants, tmp_path, start, monkeypatch):
    card = replace(
        decode_attention.card_of(torch.device("cpu")), processors=12
    )  # Decoding has many splits, a few, or one.
    monkeypatch.setattr(decode_attention, "card_of", lambda _: card)
    tiny_vl.build().save_pretrained(tmp_path)
    runner = start(tmp_path, dtype="bfloat16", warmup=True, max_num_batched_tokens=budget, max_num_seqs=40)
    runner._parts.warmup._every_variant()  # which a CPU has no need of
    warmed = set(variants)
    variants.clear()
    images = patches([(1, 2, 2), (2, 4, 4)])
    send_a_mix(runner, rounds=5, lengths=[1, 15, 16, 17, 2, 70], counts=[1, 2, 5, 17, 34], with_images=images)
    assert len(variants) > 20 and not variants - warmed


def test_warmup_reaches_every_kernel_variant_of_an_encoder(variants, tmp_path, start):
    save_bert(tmp_path, "BertForSequenceClassification", num_labels=1)
    runner = start(tmp_path, warmup=True)
    runner._parts.warmup._every_variant()
    warmed = set(variants)
    variants.clear()
    for length in (1, 2, 3, 9, 16, 17, 100):
        runner.pool([token_ids(length), [5]], POOLINGS[:2])
        runner.score("w5", words(length))
    assert variants
    assert variants - warmed == set()


@pytest.mark.gpu
@pytest.mark.parametrize(("width", "seqs"), [(320, 130), (448, 8)])
def test_ready_means_ready(width, seqs, tmp_path, start, monkeypatch):
    vocab, longest = 151_936 + width, 4096
    rope = {"rope_type": "default", "rope_theta": 5e5, "mrope_section": [12, 12, 8]}
    shape = {"hidden_size": width, "num_attention_heads": width // 64, "num_key_value_heads": 1}
    model = tiny_vl.build(vocab_size=vocab, max_position_embeddings=longest, rope_parameters=rope, **shape)
    model.save_pretrained(tmp_path)
    limits = {"max_num_seqs": seqs, "max_num_batched_tokens": 1500, "kv_cache_tokens": 300_000, "max_pixels": 896 * 896}
    with no_surprises(start, tmp_path, monkeypatch, **limits) as runner:
        images = patches([(1, 2, 2), (1, 22, 32), (1, 6, 10), (4, 8, 8)])
        send_a_mix(
            runner,
            rounds=14,
            lengths=[1, 15, 16, 17, 2, 33, 513],
            counts=[1, 2, 16, 17, 5, 33, 140],
            with_images=images,
        )

        few = {"max_new_tokens": 3, "ignore_eos": True}
        histories = [list(range(1000 + row, row + longest + 990)) for row in range(min(seqs, 70))]
        runner.generate(histories, SamplingParams(top_p=0.9, **PENALTIES, max_new_tokens=10))
        runner.generate(histories, SamplingParams(top_p=0.9, logprobs=20, **PENALTIES, **few))  # all at once: cached
        runner.generate([[5]] * seqs, SamplingParams(top_p=0.9, logprobs=20, **PENALTIES, **few))
        runner.generate(histories[0], SamplingParams(prompt_logprobs=20, **few))
        runner.pool(histories[:3], POOLINGS[0])
        runner.generate([tiny_vl.prompt(1, (1, 64, 64), seed=seed) for seed in range(32)], SamplingParams(**few))
        runner.session().step(token_ids=histories[0])


@pytest.mark.gpu
def test_an_encoder_is_ready_too(tmp_path, start, monkeypatch):
    shape = {"hidden_size": 576, "num_attention_heads": 9, "intermediate_size": 2304, "max_position_embeddings": 512}
    save_bert(tmp_path, "BertForSequenceClassification", num_labels=1, **shape)
    draw = random.Random(0)
    with no_surprises(start, tmp_path, monkeypatch, max_num_seqs=256, truncate=True) as runner:
        for count in (1, 1, 1, 2, 2, 3, 16, 17, 300):
            texts = [words(draw.choice([1, 3, 6, 14, 15, 30, 257, 600])) for _ in range(count)]
            runner.pool(texts, draw.choices(POOLINGS, k=count))
            runner.score("w5", texts)
        runner.pool([[5], *[token_ids(512)] * 20, *[token_ids(257)] * 40], POOLINGS[0])


def save_family(family, folder):
    """Returns what draws a prompt with images, where the family has a tower."""
    if family == "gemma4-moe":
        tiny_gemma4.save(folder, moe=True)
        return pictures([tiny_gemma4.IMAGE])
    if family == "qwen3-vl-moe":
        tiny_qwen_vl.save(folder, moe=True)
    elif family == "qwen3.5-moe":
        tiny_delta.build_with_tower(family).save_pretrained(folder)
        tiny_qwen_vl.save_processor(folder)
    else:
        (tiny_delta if family in tiny_delta.FAMILIES else tiny).build(family).save_pretrained(folder)
        return None
    return pictures([tiny_qwen_vl.START, tiny_qwen_vl.IMAGE, tiny_qwen_vl.END])


def pictures(placeholder):
    def prompt(draw, length):
        image = tiny_qwen_vl.picture(draw.choice([16, 40, 90]), draw.choice([16, 64]), draw.randrange(99))
        return Prompt(token_ids=[5, *placeholder, *token_ids(length)], images=[image])

    return prompt


def send_a_family_its_mix(runner, with_images):
    send_a_mix(runner, rounds=4, lengths=[1, 15, 16, 17, 2, 140], counts=[1, 2, 5, 9], with_images=with_images)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_warmup_reaches_every_kernel_variant_of_a_family(family, variants, tmp_path, start):
    with_images = save_family(family, tmp_path)
    runner = start(tmp_path, dtype="bfloat16", warmup=True, max_num_batched_tokens=100, max_num_seqs=8)
    runner._parts.warmup._every_variant()
    warmed = set(variants)
    variants.clear()
    send_a_family_its_mix(runner, with_images)
    assert variants
    assert variants - warmed == set()


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_is_ready(family, tmp_path, start, monkeypatch):
    with_images = save_family(family, tmp_path)
    with no_surprises(start, tmp_path, monkeypatch, max_num_batched_tokens=100, max_num_seqs=8) as runner:
        send_a_family_its_mix(runner, with_images)
