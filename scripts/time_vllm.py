"""Times vLLM on the workloads of `model-executor bench`, by the same method. Prints a line of JSON for each.

    python scripts/time_vllm.py configs/shapes/qwen3-0.6b single chat128

Run it with a Python that has vLLM. This project need not be installed there.
"""

import argparse
import json
import statistics
import sys
import time
from itertools import count, islice
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
# Ours first: importing vLLM puts a module of its own under the name `model_executor`.
from model_executor.bench.workloads import WORKLOADS, texts

# isort: split
import torch
import vllm
from vllm.model_executor.model_loader import dummy_loader
from vllm.sampling_params import RequestOutputKind

SETTINGS = {
    "load_format": "dummy",
    "skip_tokenizer_init": True,
    "dtype": "bfloat16",
    "max_model_len": 32768,
    "max_num_seqs": 256,
}
AWQ_STEP = 0.003  # between two of the 16 levels, which spreads random ones about as far as N(0, 0.02)

Request = tuple[dict[str, list[int]], vllm.SamplingParams]
_request_ids = map("timed-{}".format, count())
_small_weights = dummy_loader.initialize_single_dummy_weight


def randomize(weight: torch.Tensor, name: str = "", **_: Any) -> None:
    """As `weights: random`. vLLM's own are so small that every token would go to the same few experts."""
    values = weight.data
    if name in ("qweight", "qzeros"):
        values.view(torch.uint8).random_()
    elif values.is_meta or not values.is_floating_point() or values.itemsize == 1:
        _small_weights(weight, name=name)
    elif name == "scales":
        values.fill_(AWQ_STEP)
    elif "bias" in name:
        values.zero_()
    elif values.dim() > 1:
        values.normal_(0, 0.02)
    else:
        values.fill_(1)


# On import, since the process that vLLM starts for its engine imports this file but does not call `main`.
dummy_loader.initialize_single_dummy_weight = randomize


def send(llm: vllm.LLM, requests: list[Request], clients: int | None) -> list[vllm.RequestOutput]:
    if clients is None:
        prompts, params = zip(*requests, strict=True)
        return llm.generate(list(prompts), list(params), use_tqdm=False)
    unsent, idle, outputs = iter(requests), clients, []
    while len(outputs) < len(requests):
        for prompt, params in islice(unsent, idle):
            llm.llm_engine.add_request(next(_request_ids), prompt, params)
        ended = [output for output in llm.llm_engine.step() if output.finished]
        outputs += ended
        idle = len(ended)
    return outputs


def time_run(llm: vllm.LLM, name: str, repeat: int, vocab_size: int) -> float:
    work = WORKLOADS[name]
    options = {**work.sampling, "ignore_eos": True, "detokenize": False, "output_kind": RequestOutputKind.FINAL_ONLY}
    requests = [
        ({"prompt_token_ids": prompt}, vllm.SamplingParams(max_tokens=new_tokens, **options))
        for prompt, new_tokens in texts(name, repeat, vocab_size)
    ]
    start = time.perf_counter()
    outputs = send(llm, requests, work.clients)
    seconds = time.perf_counter() - start
    if sum(len(output.outputs[0].token_ids) for output in outputs) != sum(new for _, new in work.lengths()):
        sys.exit(f"A request of {name} ended early, so its time would not count.")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape", type=Path, help="a folder with a config.json")
    on_text = [name for name, work in WORKLOADS.items() if not work.image]
    parser.add_argument("workloads", nargs="+", choices=on_text)
    parser.add_argument("--settings", type=json.loads, default={}, help="further keywords of vllm.LLM, as JSON")
    given = parser.parse_args()
    config = json.loads((given.shape / "config.json").read_text())
    vocab_size = config.get("text_config", config)["vocab_size"]
    llm = vllm.LLM(str(given.shape), **SETTINGS | given.settings)
    where = {"vllm": vllm.__version__, "card": torch.cuda.get_device_name(), "shape": given.shape.name}
    where["kv_cache_tokens"] = llm.llm_engine.vllm_config.cache_config.kv_cache_size_tokens
    for name in given.workloads:
        runs = [time_run(llm, name, repeat, vocab_size) for repeat in range(WORKLOADS[name].repeats + 1)][1:]
        print(json.dumps({**where, "workload": name, "seconds": statistics.median(runs), "runs": runs}), flush=True)


if __name__ == "__main__":
    main()
