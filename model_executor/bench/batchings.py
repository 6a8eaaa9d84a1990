"""Sends one request in many random batches, and counts its different results. With `batch_invariant` there is one."""

import random
from collections.abc import Iterator
from dataclasses import replace
from time import perf_counter
from typing import Any

from model_executor.api.runner import Runner
from model_executor.bench.workloads import BATCHINGS, requests
from model_executor.config.settings import Settings
from model_executor.core.errors import ConfigError
from model_executor.core.params import SamplingParams
from model_executor.core.prompt import Prompt
from model_executor.core.results import Result

_COUNT = 200
_NEW_TOKENS = 8


def time_batchings(settings: Settings, names: list[str]) -> Iterator[dict[str, Any]]:
    with Runner(**vars(settings)) as runner:
        for name in names:
            prompt, other = (requests(BATCHINGS[name], repeat, runner.model.config)[0][0] for repeat in range(2))
            start = perf_counter()
            found = Batchings(runner, prompt, other).compare(_COUNT)
            holds = found["results"] == 1 and found["replay_equal"]
            failed = settings.batch_invariant and not holds
            yield {"workload": name, "seconds": perf_counter() - start, **found, "failed": failed}


class Batchings:
    """Of `prompt`, which has token ids. Its company is random text, and at times `other`, which may have an image."""

    def __init__(self, runner: Runner, prompt: Prompt, other: Prompt) -> None:
        assert prompt.token_ids is not None
        self._runner, self._prompt, self._other = runner, prompt, other
        self._ids = list(prompt.token_ids)
        self._draw = random.Random(0)
        config = runner.model.config
        named = (token for key, token in config.raw.items() if key.endswith(("_token_id", "_token_index")))
        special = {token for token in named if isinstance(token, int) and token < config.vocab_size}
        self._text = [token for token in range(config.vocab_size) if token not in special]
        self._after_media = max((index + 1 for index, token in enumerate(self._ids) if token in special), default=1)
        # In a prompt, a drawn marker would ask for an image.
        self._params = SamplingParams(
            seed=0, temperature=1.0, max_new_tokens=_NEW_TOKENS, ignore_eos=True, logprobs=5,
            logit_bias=dict.fromkeys(special, -100.0),
        )  # fmt: skip

    def compare(self, count: int) -> dict[str, Any]:
        """Also says whether the finished sequence, as a prompt, has the logprobs that were sampled."""
        results = [self._in_a_batch() for _ in range(count)]
        first = results[0]
        finished = replace(self._prompt, token_ids=self._ids + first.token_ids)
        [replayed] = self._generate([finished], [replace(self._params, max_new_tokens=1, prompt_logprobs=5)])
        return {
            "batchings": count,
            "results": len({repr((result.token_ids, result.logprobs)) for result in results}),
            "from_the_cache": sum(result.cached_tokens > 0 for result in results),
            "replay_equal": (replayed.prompt_logprobs or [])[len(self._ids) :] == first.logprobs,
        }

    def _in_a_batch(self) -> Result:
        runner, draw = self._runner, self._draw
        settings = runner.client.settings
        runner.reset_prefix_cache()
        if draw.random() < 0.4:
            prefix = replace(self._prompt, token_ids=self._ids[: draw.randint(self._after_media, len(self._ids))])
            self._generate([prefix], [replace(self._params, max_new_tokens=1)])
        longest = min(len(self._ids), 512)
        before = []
        if draw.random() < 0.4:  # These leave the request only a part of its first step.
            whole, rest = divmod(max(settings.max_num_batched_tokens - draw.randint(1, len(self._ids)), 0), longest)
            before = [self._random_text(length) for length in [longest] * whole + [rest] if length]
        count = int(2 ** draw.uniform(0, 7)) - 1
        after = [self._random_text(draw.randint(1, min(longest, 64))) for _ in range(min(count, settings.max_num_seqs))]
        if draw.random() < 0.2:
            after.insert(0, self._other)
        prompts = [*before, self._prompt, *after]
        params = [self._random_params() for _ in prompts]
        params[len(before)] = self._params
        return self._generate(prompts, params)[len(before)]

    def _random_text(self, length: int) -> Prompt:
        return Prompt(token_ids=self._draw.choices(self._text, k=length))

    def _random_params(self) -> SamplingParams:
        tokens, logprobs = self._draw.randint(1, _NEW_TOKENS), self._draw.choice([None, 0, 20])
        return SamplingParams(max_new_tokens=tokens, ignore_eos=True, logprobs=logprobs)

    def _generate(self, prompts: list[Prompt], params: list[SamplingParams]) -> list[Result]:
        results = self._runner.generate(prompts, params)
        for result in results:
            if result.error:
                raise ConfigError(f"A request failed, so there is nothing to compare: {result.error}")
        return results
