"""Prometheus metrics. A step only adds to a number; all else is read when somebody scrapes."""

import time
from bisect import bisect_left
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import NamedTuple, get_args

from prometheus_client import CollectorRegistry, Counter, Histogram, Info
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.exposition import choose_encoder

from model_executor import __version__
from model_executor.api.client import Client
from model_executor.api.stepper import Observer
from model_executor.core.errors import printable
from model_executor.core.results import FinishReason
from model_executor.requests.feed import Feed

_PREFIX = "model_executor_"
_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_GAP_SECONDS = (0.001, 0.0025, 0.005, *_SECONDS[:-2])
_RATE_WINDOW = 10  # seconds


class Metrics(Observer):
    def __init__(self, client: Client, model_name: str, calls: Counter) -> None:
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
        for reason in get_args(FinishReason):
            self._finished.labels(reason)
        self._queued = self._by_kind("request_queue_time_seconds", "From a call's arrival to a sequence's first step.")
        self._duration = self._by_kind("request_duration_seconds", "From a call's arrival to a sequence's end.")
        self._gaps = _Gaps()
        about = Info(_PREFIX.rstrip("_"), "What is served.", registry=self._registry)
        about.info({"model": printable(model_name), "version": __version__})
        for collector in (calls, self._gaps, self):
            self._registry.register(collector)

    def _by_kind(self, name: str, text: str) -> dict[str, Histogram]:
        histogram = Histogram(_PREFIX + name, text, ["kind"], registry=self._registry, buckets=_SECONDS)
        return {kind: histogram.labels(kind) for kind in ("generate", "pooling")}

    def first_token(self, seconds: float) -> None:
        self._first_token.observe(seconds)

    def generated(self, tokens: int, seconds: float | None) -> None:
        self._generated += tokens
        if seconds is not None:
            self._gaps.add(tokens, seconds)

    def ended(self, feed: Feed, reason: FinishReason, arrived: float) -> None:
        now = time.monotonic()
        kind = "pooling" if feed.request.sampling is None else "generate"
        self._queued[kind].observe((feed.request.started or now) - arrived)
        self._duration[kind].observe(now - arrived)
        self._finished.labels(reason).inc()
        self._prompt += feed.prompt_length
        self._cached += feed.cached_tokens
        self._drafted += feed.drafted_tokens
        self._accepted += feed.accepted_tokens

    def scrape(self, accept: str, with_experts: bool) -> tuple[bytes, str]:
        """The text in the format that `accept` asks for, and its media type. May wait for a step. One at a time."""
        families = list(self._registry.collect())
        if with_experts and not self._client.closed:
            families.append(_expert_tokens(self._client.expert_tallies()))
        encode, media_type = choose_encoder(accept)
        return encode(_Collected(families)), media_type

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


class _Gaps:
    """The times between a sequence's tokens. The library's histogram would take a lock twice for each token."""

    def __init__(self) -> None:
        self._counts = [0] * (len(_GAP_SECONDS) + 1)
        self._seconds = 0.0

    def add(self, tokens: int, seconds: float) -> None:
        self._counts[bisect_left(_GAP_SECONDS, seconds / tokens)] += tokens
        self._seconds += seconds

    def collect(self) -> Iterator[Metric]:
        bounds = [*(str(float(bound)) for bound in _GAP_SECONDS), "+Inf"]
        buckets = list(zip(bounds, accumulate(self._counts), strict=True))
        name = f"{_PREFIX}inter_token_latency_seconds"
        yield HistogramMetricFamily(name, "From a sequence's token to its next.", buckets, self._seconds)


class _Collected(NamedTuple):
    families: list[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.families


def _expert_tokens(tallies: dict[str, list[int]]) -> Metric:
    family = CounterMetricFamily(f"{_PREFIX}expert_tokens", "Tokens routed.", labels=["bank", "expert"])
    for name, tally in tallies.items():
        for expert, count in enumerate(tally):
            family.add_metric([name, str(expert)], count)
    return family
