import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

SHARED_MEMORY = {80: 163 << 10, 86: 99 << 10, 89: 99 << 10, 90: 227 << 10, 100: 227 << 10, 120: 99 << 10}


def compiled(capability, *groups):
    pytest.importorskip("triton")
    script = Path(__file__).with_name("compile_for_gpu.py")
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = str(script.parents[2])
    kernels = json.loads(subprocess.check_output([sys.executable, script, str(capability), *groups], env=environment))
    assert [kernel for kernel in kernels if kernel["shared"] > SHARED_MEMORY[capability]] == []
    return kernels


def compile_to_fit(capability, *groups):
    """The names of the kernels."""
    return {kernel["name"] for kernel in compiled(capability, *groups)}


def test_a_decoding_step_and_an_fp8_product_compile():
    assert {"_decode_kernel", "_up_kernel", "_to_fp8_kernel", "_dense_kernel"} <= compile_to_fit(90, "least")


@pytest.mark.slow
@pytest.mark.parametrize(("capability", "count"), [(90, 29), (86, 23)])
def test_kernels_compile_and_fit_the_card(capability, count):
    assert len(compile_to_fit(capability)) == count


@pytest.mark.slow
@pytest.mark.parametrize("capability", [90, 86])
def test_the_kernels_for_drafts_fit(capability):
    assert {"_decode_kernel", "_drafts_kernel", "_ngram_kernel"} <= compile_to_fit(capability, "drafts")


@pytest.mark.slow
@pytest.mark.parametrize("capability", SHARED_MEMORY)
def test_the_delta_net_and_heads_of_256_fit_every_card(capability):
    wanted = {"_prompt_kernel", "_decode_kernel", "_step_kernel", "_convolve_kernel", "_solve_kernel", "_scan_kernel"}
    assert wanted <= compile_to_fit(capability, "bfloat16", "float32", "routers")


@pytest.mark.slow
@pytest.mark.parametrize("capability", SHARED_MEMORY)
def test_heads_of_512_fit_every_card(capability):
    caches = ["bfloat16", "float32", *["float8_e4m3fn"] * (capability >= 89)]
    wanted = {"_prompt_kernel", "_decode_kernel", "_prefix_kernel", "_before_kernel", "_after_kernel"}
    assert wanted <= compile_to_fit(capability, *(f"gemma4-{cache}" for cache in caches))


@pytest.mark.slow
@pytest.mark.parametrize("capability", [86, 90])
def test_the_adapters_kernels_compile(capability):
    assert {"_narrow_kernel", "_widen_kernel", "_order_kernel"} <= compile_to_fit(capability, "adapters")


@pytest.mark.slow
@pytest.mark.parametrize("capability", SHARED_MEMORY)
def test_latent_attention_fits_every_card(capability):
    wanted = {"_store_kernel", "_heads_kernel", "_latent_kernel", "_latent_prefix_kernel", "_expand_kernel"}
    assert wanted <= compile_to_fit(capability, "latent", "other-latents")


@pytest.mark.slow
@pytest.mark.parametrize(("capability", "instructions"), [(90, ["wgmma k16", "mma k16"]), (86, ["mma k16"])])
def test_invariant_steps_share_their_kernels_or_their_instructions(capability, instructions):
    """That Hopper's two give the same bits is for `test_invariant.py` to show, on the card."""
    kernels = compiled(capability, "invariant")
    names = [kernel["name"] for kernel in kernels]
    for name in ("_logits_kernel", "_select_kernel", "_sum_kernel", "_log_softmax_kernel"):
        assert names.count(name) == 1, name
    products = [each for each in kernels if each["name"] in ("_unsplit_kernel", "_experts_kernel", "_product_kernel")]
    assert {tuple(kernel["instructions"]) for kernel in products} == {(each,) for each in instructions}
