"""What drafts cost and gain: the same work by a runner without speculation, and then by one with it."""

import gc
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from model_executor.api import work
from model_executor.api.runner import Runner
from model_executor.bench.timing import send, time_workload, wall_seconds
from model_executor.bench.workloads import DRAFT_STEPS, WITH_DRAFTS, WORKLOADS, requests
from model_executor.config.settings import Settings
from model_executor.core.errors import ConfigError
from model_executor.core.params import SamplingParams
from model_executor.core.results import Result
from model_executor.requests.conversation import Conversation

Row = dict[str, Any]

_GPU_STEPS, _CPU_STEPS = 32, 2  # that are timed together
_RUNS = 3
_CODE = '''def summarize(records, limit):
    """Count the records of each user, and return the busiest users."""
    counts = {}
    for record in records:
        if record.get("status") != "ok":
            continue
        user = record["user"].strip().lower()
        counts[user] = counts.get(user, 0) + 1
    ranked = sorted(counts.items(), key=lambda item: item[1], reverse=True)
    result = []
    for user, count in ranked[:limit]:
        result.append({"user": user, "count": count, "share": count / len(records)})
    return result'''
_REWRITE = (
    f"Rewrite this code, and rename the function to busiest_users. Change nothing else.\n\n```python\n{_CODE}\n```"
)


class DraftTally:
    """Counts the drafts of a workload's last run."""

    def __init__(self, generate: Callable[..., list[Result]]) -> None:
        self._generate = generate
        self._results: list[Result] = []

    def generate(self, *requests: Any) -> None:
        self._results = self._generate(*requests)

    def row(self) -> Row:
        return _counts(self._results)


def time_speculation(settings: Settings, names: list[str]) -> Iterator[Row]:
    if not settings.speculation:
        raise ConfigError(f"The workload {names[0]} compares with and without drafts. Set --speculation.")
    plain = list(_time_all(replace(settings, speculation={}), names))
    for name, without, row in zip(names, plain, _time_all(settings, names), strict=True):
        row |= {"plain": without["seconds"], "ratio": row["seconds"] / without["seconds"]}
        if "token_ids" in row:
            row["same_tokens"] = row.pop("token_ids") == without["token_ids"]
            row["plain_processor_seconds"] = without["processor_seconds"]
        yield {"workload": name, **row}


def _time_all(settings: Settings, names: list[str]) -> Iterator[Row]:
    gc.collect()
    torch.cuda.empty_cache()
    with Runner(**vars(settings)) as runner:
        for name in names:
            if name in DRAFT_STEPS:
                yield _time_step(runner, DRAFT_STEPS[name])
            elif name in WITH_DRAFTS:
                tally = DraftTally(partial(send, runner, WORKLOADS[WITH_DRAFTS[name]]))
                yield time_workload(tally.generate, WITH_DRAFTS[name], runner.model.config) | tally.row()
            else:
                yield _time_rewrite(runner)


def _time_step(runner: Runner, name: str) -> Row:
    """One step of the whole engine, while all of the workload's requests decode."""
    client, feeds = runner.client, []
    steps = _GPU_STEPS if runner.model.embed_tokens.weight.is_cuda else _CPU_STEPS
    for prompt in requests(name, 0, runner.model.config)[0]:
        params = WORKLOADS[name].params(min(client.max_length - len(prompt.token_ids or ()), 2048))
        feeds.append(work.single(client, prompt, params, Conversation(), pieces=False))

    def run() -> None:
        for _ in range(steps):
            client.step()

    client.submit(feeds)
    while not all(feed.generated or feed.request.finish_reason for feed in feeds):
        client.step()
    runs = [wall_seconds(run) / steps for _ in range(_RUNS + 1)][1:]
    is_whole = client.load().running == len(feeds)
    client.abort(feeds)
    if not is_whole:
        raise ConfigError("Not all requests ran in every step. Raise max_model_len, max_num_seqs or kv_cache_tokens.")
    return {"seconds": statistics.median(runs), "runs": runs, **_counts(feeds)}


def _time_rewrite(runner: Runner) -> Row:
    """A trained model's greedy answer. After the untimed run, its prompt is in the prefix cache."""
    params = SamplingParams(temperature=0, repetition_penalty=1, max_new_tokens=160)
    results, runs, processor = [], [], []
    for _ in range(_RUNS + 1):
        start = time.process_time()
        runs.append(wall_seconds(lambda: results.extend(runner.chat([{"role": "user", "content": _REWRITE}], params))))
        processor.append(time.process_time() - start)
    times = {"seconds": statistics.median(runs[1:]), "processor_seconds": statistics.median(processor[1:])}
    return {**times, "runs": runs[1:], "token_ids": results[-1].token_ids, **_counts(results[-1:])}


def _counts(counted: list[Any]) -> Row:
    return {name: sum(getattr(each, name) for each in counted) for name in ("drafted_tokens", "accepted_tokens")}
