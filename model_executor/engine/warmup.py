"""Dummy runs: they measure the memory that a step needs, and compile and capture all that a request could.

They bypass the scheduler and write only to the cache's scratch page, so they leave no trace.
"""

from __future__ import annotations

import time
from array import array
from collections.abc import Callable

import numpy as np
import psutil
import torch
from torch import Tensor

from model_executor.kernels.backend import compiling_in_parallel
from model_executor.kernels.linear import FEW_ROWS
from model_executor.layers import MultimodalMoE
from model_executor.processors.base import Processor
from model_executor.runner.model_runner import ModelRunner
from model_executor.runner.sampler import Sampler
from model_executor.types.batch import pages_for
from model_executor.types.errors import ConfigError
from model_executor.types.params import Sampling
from model_executor.types.request import CachedSequence, Chunk, Request
from model_executor.types.results import DummyRun

_COSTLIEST = Sampling(
    top_k=50, top_p=0.9, min_p=0.01, repetition_penalty=1.1, frequency_penalty=0.1, logit_bias={0: 1.0}, logprobs=20
)
_CPU_MEDIA_TOKENS = 128  # A CPU sizes nothing from the peak, and its largest image can take minutes.


class Warmup:
    def __init__(self, runner: ModelRunner, processor: Processor | None) -> None:
        self._runner, self._processor = runner, processor
        self._on_gpu = runner.device.type == "cuda"
        self._image_bank = any(isinstance(module, MultimodalMoE) for module in runner.model.modules())
        self.report: list[DummyRun] = []
        self.working_bytes = 0  # the most that a run needed beyond what was there before it

    def compile(self) -> None:
        """Compile every kernel variant, and then run each, which loads it."""
        if self._on_gpu:
            self._measure("kernels", self._runner.max_tokens, self._compile, "max_num_batched_tokens")

    def largest_runs(self) -> None:
        runner = self._runner
        # A CPU compiles nothing and does not size its cache from the peak, and a full step there can take minutes.
        tokens = runner.max_tokens if self._on_gpu else runner.max_sequences
        self._measure("forward", tokens, lambda: self._forward(tokens, self._image_bank), "max_num_batched_tokens")
        self.sampler_run(runner.max_sequences)
        if self._processor is not None:
            self._vision_run(self._processor)

    def sampler_run(self, requests: int) -> DummyRun:
        return self._measure("sampler", requests, lambda: self._sample(requests, _COSTLIEST), "max_num_seqs")

    def capture_graphs(self) -> None:
        if (graphs := self._runner.graphs) is not None:

            def capture() -> None:
                for size in reversed(graphs.sizes):  # The largest first, so that the others fit in its memory.
                    self._runner.forward([self._chunk(1)] * size)

            self._measure("graphs", len(graphs.sizes), capture, "gpu_memory_utilization")

    def _vision_run(self, processor: Processor) -> None:
        runner = self._runner
        span = processor.largest_media(runner.max_length if self._on_gpu else min(runner.max_length, _CPU_MEDIA_TOKENS))

        def encode() -> None:
            # Images are encoded one at a time, and the rows of the step's earlier ones wait meanwhile.
            held = self._step_rows()
            runner.model.encode_media(**span.media or {})
            del held

        self._measure("vision", span.end - span.start, encode, "max_pixels")

    def _step_rows(self, at_least: int = 0) -> Tensor:
        runner = self._runner
        rows = max(at_least, runner.max_tokens if self._on_gpu else 0)
        return runner.model.embed_tokens.weight.new_zeros(rows, runner.model.config.hidden_size)

    def _straddling_rows(self) -> Tensor:
        """A video that is longer than a step keeps its rows on the device, whatever else runs meanwhile."""
        model, processor = self._runner.model, self._processor
        rows = processor.longest_span(self._runner.max_length) if processor and self._on_gpu else 0
        return model.embed_tokens.weight.new_empty(rows, model.config.hidden_size)

    def _compile(self) -> None:
        with compiling_in_parallel():
            self._every_variant()
        self._every_variant()

    def _every_variant(self) -> None:
        """Kernels vary with the power of two of the row count, and with whether there are image tokens."""
        runner = self._runner
        for power in range(runner.max_tokens.bit_length() + 1):
            rows = min(2**power, runner.max_tokens)
            for images in {False, self._image_bank}:
                self._forward(rows, images)
            if rows <= FEW_ROWS:
                self._sample(rows, Sampling())
        runner.forward([self._chunk(1)] * runner.max_sequences, graphed=False)
        self._sample(1, _COSTLIEST)

    def _forward(self, tokens: int, images: bool) -> None:
        longest = self._runner.max_length
        lengths = [tokens % longest] * (tokens % longest > 0) + [longest] * (tokens // longest)
        self._runner.forward([self._chunk(length, images) for length in lengths], graphed=False)

    def _chunk(self, length: int, images: bool = False) -> Chunk[CachedSequence]:
        sequence = CachedSequence(
            token_ids=(np.arange(length) % self._runner.model.config.vocab_size).tolist(),
            token_types=np.ones(length, dtype=np.int32) if images else None,
            pages=array("i", [0] * pages_for(length)),
        )
        return Chunk(sequence, 0, length)

    def _sample(self, count: int, sampling: Sampling) -> None:
        hidden = self._step_rows(count)  # A full step's hidden states are still held while its tokens are drawn.
        requests = [Request(token_ids=[0], prompt_length=1, max_length=2, sampling=sampling) for _ in range(count)]
        Sampler().sample(self._runner.model.logits(hidden[:count]), requests)

    def _measure(self, kind: str, size: int, run: Callable[[], object], setting: str) -> DummyRun:
        device, start = self._runner.device, time.perf_counter()
        if self._on_gpu:
            torch.cuda.reset_peak_memory_stats(device)
            before = torch.cuda.memory_allocated(device)
        try:
            held = self._straddling_rows()
            run()
            del held
        except (torch.OutOfMemoryError, MemoryError):
            raise ConfigError(f"The dummy {kind} run of size {size} ran out of memory. Lower {setting}.") from None
        if self._on_gpu:
            torch.cuda.synchronize(device)
            peak = torch.cuda.max_memory_allocated(device)
            self.working_bytes = max(self.working_bytes, peak - before)
        else:
            peak = psutil.Process().memory_info().rss
        self.report.append(DummyRun(kind, size, time.perf_counter() - start, peak))
        return self.report[-1]
