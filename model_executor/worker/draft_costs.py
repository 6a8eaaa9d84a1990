"""Dummy steps with drafts, and what they cost beside a step without."""

from __future__ import annotations

import time
from array import array
from bisect import bisect_left
from collections.abc import Mapping
from functools import partial

import numpy as np

from model_executor.core.cache_spec import pages_for
from model_executor.core.params import Sampling
from model_executor.core.request import Chunk, Request
from model_executor.core.token_rules import TokenRules
from model_executor.worker.logprobs import ROWS_AT_ONCE
from model_executor.worker.speculating import SpeculatingWorker
from model_executor.worker.transfer import Fence

_PERIOD = 16  # A dummy repeats so many random tokens. So it has drafts, and its rows spread over the experts.
_GPU_SEQUENCES, _CPU_SEQUENCES = (1, 4, 16, 64, 256), (1, 8)
_GPU_STEPS = 4  # that are timed together, so that the host runs ahead as it does when serving


class DraftCosts:
    def __init__(self, seconds: Mapping[int, Mapping[int, float]]) -> None:
        """`seconds` has a step's time by its drafts, 0 among them, and by its sequences."""
        self._seconds = seconds

    def ratio(self, drafts: int, sequences: int) -> float:
        """To a step without drafts."""
        return _estimate(self._seconds[drafts], sequences) / _estimate(self._seconds[0], sequences)


def _estimate(seconds: Mapping[int, float], sequences: int) -> float:
    """On the line through the nearest two measurements."""
    counts = sorted(seconds)
    if len(counts) == 1:
        return seconds[counts[0]]
    above = min(max(bisect_left(counts, sequences), 1), len(counts) - 1)
    low, high = counts[above - 1], counts[above]
    return seconds[low] + max(seconds[high] - seconds[low], 0) * (sequences - low) / (high - low)


class DraftRehearsal:
    """Like all dummy runs, these write only to the cache's units numbered 0."""

    def __init__(self, worker: SpeculatingWorker, sampling: Sampling | None = None) -> None:
        self._worker = worker
        self._sampling = sampling or Sampling()

    def every_variant(self) -> None:
        with self._worker.without_graphs():
            for shape in self._worker.graph_shapes.all():
                if shape.width > 1:
                    self._step(self._chunks(shape.sequences), shape.width - 1)

    def largest(self) -> None:
        drafts, sequences = max(self._worker.most_sequences.items(), key=lambda item: (item[0] + 1) * item[1])
        self._step(self._chunks(sequences), drafts)

    def costs(self) -> DraftCosts:
        worker = self._worker
        counts = _GPU_SEQUENCES if worker.device.type == "cuda" else _CPU_SEQUENCES
        seconds = {}
        for drafts, most in {0: worker.max_sequences, **worker.most_sequences}.items():
            seconds[drafts] = {count: self._seconds(count, drafts) for count in {min(each, most) for each in counts}}
        return DraftCosts(seconds)

    def _seconds(self, sequences: int, drafts: int) -> float:
        device = self._worker.device
        step = partial(self._step, self._chunks(sequences), drafts)
        steps, times = _GPU_STEPS if device.type == "cuda" else 1, []
        for _ in range(3):
            start = time.perf_counter()
            for _ in range(steps):
                step()
            Fence(device).wait()
            times.append((time.perf_counter() - start) / steps)
        return min(times)

    def _step(self, chunks: list[Chunk[Request]], drafts: int) -> None:
        worker, requests = self._worker, [chunk.sequence for chunk in chunks]
        try:
            if drafts:
                hidden = worker.forward_with_drafts(chunks, drafts, rehearsal=True).hidden
                worker.finish(chunks, worker.verify(hidden, requests, [drafts] * len(chunks)))
            else:
                hidden = worker.forward(chunks, rehearsal=True).hidden
                worker.finish(chunks, worker.sampler.sample(worker.logits(hidden), requests), resting=True)
        finally:
            for request in requests:
                worker.sampler.release(request)

    def _chunks(self, count: int) -> list[Chunk[Request]]:
        worker, vocab = self._worker, self._worker.model.config.vocab_size
        most = max(worker.most_sequences)
        length = min(2 * _PERIOD, worker.max_length - most)
        # Each group of rows is edited by itself, so those after the first cannot raise the peak.
        costly, usual = ((each, TokenRules(each, vocab, frozenset())) for each in (self._sampling, Sampling()))
        chunks = []
        for index, tokens in enumerate(np.random.default_rng(0).integers(vocab, size=(count, _PERIOD)).tolist()):
            sampling, rules = costly if index < ROWS_AT_ONCE else usual
            request = Request(
                token_ids=(2 * tokens)[:length],
                prompt_length=length,
                max_length=worker.max_length,
                sampling=sampling,
                rules=rules,
                key=index,
                tables=[
                    array("i", [0] * (pages_for(length + most) if kind.paged else 1)) for kind in worker.layout.kinds
                ],
            )
            chunks.append(Chunk(request, length - 1, length))
        return chunks
