"""Prometheus metrics. A step only adds to a number; all else is read when somebody scrapes."""

import time
from collections import deque
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from model_executor.api.client import Client
from model_executor.api.stepper import Observer
from model_executor.core.results import FinishReason
from model_executor.requests.feed import Feed

_PREFIX = "model_executor_"
_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_RATE_WINDOW = 10  # seconds


class Metrics(Observer):
    def __init__(self, client: Client) -> None:
        self._client = client
        self._registry = CollectorRegistry()
        self._generated = 0
        self._prompt = 0
        self._cached = 0
        self._drafted = 0
        self._accepted = 0
        self._scrapes = deque([(time.monotonic(), 0)])
        self._first_token = Histogram(
            f"{_PREFIX}time_to_first_token_seconds", "From a call's arrival.", registry=self._registry, buckets=_SECONDS
        )
        self._finished = Counter(f"{_PREFIX}requests", "Sequences that ended.", ["reason"], registry=self._registry)
        self._registry.register(self)

    def first_token(self, seconds: float) -> None:
        self._first_token.observe(seconds)

    def generated(self, tokens: int) -> None:
        self._generated += tokens

    def ended(self, feed: Feed, reason: FinishReason) -> None:
        self._finished.labels(reason).inc()
        self._prompt += feed.prompt_length
        self._cached += feed.cached_tokens
        self._drafted += feed.drafted_tokens
        self._accepted += feed.accepted_tokens

    def scrape(self, with_experts: bool) -> bytes:
        """May wait for a step. One at a time."""
        text = generate_latest(self._registry)
        if with_experts and not self._client.closed:
            text += generate_latest(_ExpertTokens(self._client.expert_tallies()))
        return text

    def collect(self) -> Iterator[Metric]:
        load = self._client.load()
        held = 1 - load.free_pages / max(load.total_pages, 1)
        for name, text, value in (
            ("requests_waiting", "Sequences in the queue.", load.waiting),
            ("requests_running", "Sequences in the batch.", load.running),
            ("kv_cache_pages", "All pages of the KV cache.", load.total_pages),
            ("kv_cache_free_pages", "Pages that no request or session holds.", load.free_pages),
            ("kv_cache_usage_ratio", "The share of pages that are held.", held),
            ("tokens_per_second", f"Generated since the last scrape that is {_RATE_WINDOW} s old.", self._rate()),
        ):
            yield GaugeMetricFamily(_PREFIX + name, text, value)
        for name, text, value in (
            ("generated_tokens", "Tokens generated.", self._generated),
            ("prompt_tokens", "Prompt tokens of the sequences that ended.", self._prompt),
            ("cached_tokens", "Those of them that the prefix cache supplied.", self._cached),
            ("drafted_tokens", "Drafts that were verified for the sequences that ended.", self._drafted),
            ("accepted_tokens", "Those of them that were right.", self._accepted),
            ("preemptions", "Times a sequence had to give up its pages.", load.preemptions),
        ):
            yield CounterMetricFamily(_PREFIX + name, text, value)

    def _rate(self) -> float:
        now = time.monotonic()
        scrapes = self._scrapes
        while len(scrapes) > 1 and scrapes[1][0] <= now - _RATE_WINDOW:
            scrapes.popleft()
        scrapes.append((now, self._generated))
        return (scrapes[-1][1] - scrapes[0][1]) / max(now - scrapes[0][0], 1e-3)


class _ExpertTokens:
    def __init__(self, tallies: dict[str, list[int]]) -> None:
        self._tallies = tallies

    def collect(self) -> Iterator[Metric]:
        family = CounterMetricFamily(f"{_PREFIX}expert_tokens", "Tokens routed.", labels=["bank", "expert"])
        for name, tally in self._tallies.items():
            for expert, count in enumerate(tally):
                family.add_metric([name, str(expert)], count)
        yield family
