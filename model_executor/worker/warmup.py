"""Dummy runs: they measure the memory that a step needs, and compile and capture all that a request could.

They bypass the scheduler and write only to the cache's units numbered 0, so they leave no trace.
"""

from __future__ import annotations

import threading
import time
from array import array
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from model_executor.core.batch import StepOutputs, StepShape
from model_executor.core.errors import ConfigError
from model_executor.core.host_memory import peak_resident_bytes
from model_executor.core.params import PER_TOKEN_TASKS, Pooling, Sampling
from model_executor.core.phases import Phases
from model_executor.core.request import CachedSequence, Chunk, Request
from model_executor.core.results import DummyRun, PlannedMemory
from model_executor.core.token_rules import TokenRules
from model_executor.kernels.launch import compiling_in_parallel
from model_executor.media.processor import Processor
from model_executor.worker.draft_costs import DraftRehearsal
from model_executor.worker.logprobs import ROWS_AT_ONCE, LogprobRows
from model_executor.worker.pooling import PooledRows, PoolingReader
from model_executor.worker.speculating import SpeculatingWorker
from model_executor.worker.worker import Worker

_COSTLIEST = Sampling(
    top_k=50,
    top_p=0.9,
    min_p=0.01,
    typical_p=0.9,
    repetition_penalty=1.1,
    frequency_penalty=0.1,
    logit_bias={0: 1.0},
)
_SLACK_BYTES = 64 << 20  # The allocator rounds blocks up, and cuBLAS takes a workspace for each thread that steps.
_CPU_MEDIA_TOKENS = 128  # A CPU sizes nothing from the peak, and its largest image can take minutes.


def prepare_triton() -> None:
    """Triton names its cached kernels by a hash of its own 400 MB. A thread works that out as the weights load."""
    with suppress(ImportError):  # The name is not public. Without it, the first launch does the hashing.
        from triton.runtime.cache import triton_key

        threading.Thread(target=triton_key, name="triton_key").start()


class Warmup:
    def __init__(self, worker: Worker, processor: Processor | None, phases: Phases) -> None:
        self._worker, self._processor, self._phases = worker, processor, phases
        self._on_gpu = worker.device.type == "cuda"
        self._typed = worker.model.token_type_count > 1  # whether a step can have tokens of type 1
        self.report: list[DummyRun] = []
        self.working_bytes = 0  # the most that a run needed beyond what was there before it
        self.full_step_bytes = 0  # what the `forward` run itself needed
        self.plan: PlannedMemory | None = None

    def finish(self) -> None:
        """Once the cache exists: capture the graphs, then make the largest runs beside both, as serving will."""
        self.report[:] = [run for run in self.report if run.kind == "kernels"]
        self.capture_graphs()
        self.working_bytes = 0
        self.largest_runs()
        if self._on_gpu:
            self.plan = self._planned()

    def update_plan(self) -> None:
        """For what has come to the device since `finish`."""
        if self.plan is not None:
            self.plan = self._planned()

    def _planned(self) -> PlannedMemory:
        worker = self._worker
        weights = sum(weight.nbytes for weight in worker.modules().parameters())
        peak = torch.cuda.memory_allocated(worker.device) + self.working_bytes + _SLACK_BYTES
        return PlannedMemory(weights, worker.storage.nbytes, self.working_bytes, peak)

    def compile(self) -> None:
        """Compile every kernel variant, and then run each, which loads it."""
        if self._on_gpu:
            self._measure("kernels", self._worker.max_tokens, self._compile, "max_num_batched_tokens")

    def largest_runs(self) -> None:
        worker = self._worker
        # A CPU compiles nothing and does not size its cache from the peak, and a full step there can take minutes.
        tokens = worker.max_tokens if self._on_gpu else worker.max_sequences
        self._measure("forward", tokens, lambda: self._full_steps(tokens), "max_num_batched_tokens")
        for task in worker.model.tasks:
            if task == "generate":
                self.sampler_run(worker.max_sequences)
            else:
                self.pooler_run(worker.max_sequences, task)
        if isinstance(worker, SpeculatingWorker) and self._on_gpu:
            rehearsal = DraftRehearsal(worker, replace(_COSTLIEST, logprobs=1))
            self._measure("drafts", worker.max_sequences, rehearsal.largest, "max_num_seqs")
        if self._processor is not None:
            self._vision_run(self._processor)

    def sampler_run(self, requests: int) -> DummyRun:
        with self._worker.kernels():
            return self._measure("sampler", requests, lambda: self._costliest_sampling(requests), "max_num_seqs")

    def pooler_run(self, requests: int, task: str) -> DummyRun:
        setting = "max_num_batched_tokens" if task in PER_TOKEN_TASKS else "max_num_seqs"
        return self._measure(f"pooler:{task}", requests, lambda: self._pool(requests, task), setting)

    def adapted_run(self, rows: int) -> None:
        """One small step, and its logits, through the adapters' launches."""
        if self._on_gpu:
            with compiling_in_parallel():
                self._adapted_step(rows)
        self._adapted_step(rows)

    def _adapted_step(self, rows: int) -> None:
        worker = self._worker
        chunks = [self._chunk(min(rows, worker.max_length, worker.max_tokens), self._typed)]
        shape = worker.shape_of(chunks)._replace(adapted=True)
        hidden = worker.forward(chunks, shape=shape, rehearsal=True).hidden
        if "generate" in worker.model.tasks:
            worker.logits(hidden)

    def capture_graphs(self) -> None:
        worker = self._worker
        if worker.graphs is None:
            return
        shapes = [shape._replace(adapted=mode) for shape in worker.graph_shapes.all() for mode in worker.adapters.modes]

        def capture() -> None:
            for shape in shapes:
                worker.capture(*shape)

        self._measure("graphs", len(shapes), capture, "gpu_memory_utilization")

    def _vision_run(self, processor: Processor) -> None:
        worker = self._worker
        span = processor.largest_media(worker.max_length if self._on_gpu else min(worker.max_length, _CPU_MEDIA_TOKENS))

        def encode() -> None:
            # Images are encoded one at a time, and the rows of the step's earlier ones wait meanwhile.
            held = [self._step_rows() for _ in range(1 + len(worker.model.injected_layers))]
            worker.model.encode_media(**span.media or {})
            del held

        self._measure("vision", span.end - span.start, encode, "max_pixels")

    def _step_rows(self, at_least: int = 0) -> Tensor:
        worker = self._worker
        rows = max(at_least, worker.max_tokens if self._on_gpu else 0)
        return worker.model.embed_tokens.weight.new_zeros(rows, worker.model.config.hidden_size)

    def _straddling_rows(self) -> Tensor:
        """A video that is longer than a step keeps its rows on the device, whatever else runs meanwhile."""
        model, processor = self._worker.model, self._processor
        rows = processor.longest_span(self._worker.max_length) if processor and self._on_gpu else 0
        return model.embed_tokens.weight.new_empty(rows, 1 + len(model.injected_layers), model.config.hidden_size)

    def _compile(self) -> None:
        with compiling_in_parallel():
            self._every_variant()
        self._every_variant()

    def _every_variant(self) -> None:
        """Kernels vary with the power of two of the row count, with image tokens, and with the decoding rows' count."""
        worker, generates = self._worker, "generate" in self._worker.model.tasks
        for power in range((worker.max_tokens - 1).bit_length() + 1):
            rows = min(2**power, worker.max_tokens)
            for images in {False, self._typed}:
                self._forward(rows, images)
            if generates and rows == 1:
                self._sample(rows, Sampling())
            elif generates and rows < 2 * max(worker.max_sequences, ROWS_AT_ONCE):  # The head may take our kernels.
                worker.logits(self._step_rows(rows)[:rows])
        # One sequence has variants of its own. Each other serves counts from two on, or over a factor of two or more.
        for count in sorted({min(2**power, worker.max_sequences) for power in range(11)}):
            decodes = [self._chunk(1)] * count
            self._rehearse(decodes)
            # Beside a prompt, the decoding rows take variants that do not rotate them.
            if worker.max_length > 1 and worker.max_tokens > 2:
                self._rehearse([*decodes[: worker.max_tokens - 2], self._chunk(2)])
        for shape in worker.graph_shapes.all():
            if shape.shared:
                self._pass([self._chunk(1)], shape)
        if worker.model.config.causal:  # A graph of mixed rows takes variants that count the sequences themselves.
            self._pass([self._chunk(1)], StepShape(1, 2, None))
            self._pass([self._chunk(1)], next(shape for shape in worker.graph_shapes.all() if shape.decodes is None))
        if isinstance(worker, SpeculatingWorker):
            DraftRehearsal(worker).every_variant()
        if generates:
            # Edited logits are float32. No logprobs here: they index by the drawn token, which is garbage in compiling.
            self._sample(1, Sampling(begin_suppress_tokens=(0,)))

    def _full_steps(self, tokens: int) -> None:
        """Text alone can take more memory on a GPU: its experts meet more rows, and may be unpacked for them."""
        if self._typed and self._on_gpu:
            self._forward(tokens, images=False)
        self._forward(tokens, self._typed)

    def _forward(self, tokens: int, images: bool) -> None:
        longest = self._worker.max_length
        lengths = [tokens % longest] * (tokens % longest > 0) + [longest] * (tokens // longest)
        chunks = [self._chunk(length, images) for length in lengths]
        self._rehearse(chunks, injected=bool(self._worker.model.injected_layers))

    def _rehearse(self, chunks: list[Chunk[CachedSequence]], *, injected: bool = False) -> None:
        shape = self._worker.shape_of(chunks)._replace(injected=injected)
        self._pass(chunks, shape)

    def _pass(self, chunks: list[Chunk[CachedSequence]], shape: StepShape) -> None:
        for adapted in self._worker.adapters.modes:
            self._worker.forward(chunks, shape=shape._replace(adapted=adapted), rehearsal=True)
            if isinstance(self._worker, SpeculatingWorker):
                self._worker.finish(chunks, None)

    def _chunk(self, length: int, images: bool = False) -> Chunk[CachedSequence]:
        sequence = CachedSequence(
            token_ids=(np.arange(length) % self._worker.model.config.vocab_size).tolist(),
            token_types=np.ones(length, dtype=np.int32) if images else None,
            tables=[array("i", [0] * kind.most_units(length, length)) for kind in self._worker.layout.kinds],
        )
        return Chunk(sequence, 0, length)

    def _costliest_sampling(self, count: int) -> None:
        worker, vocab = self._worker, self._worker.model.config.vocab_size
        # Penalties cost memory by the distinct tokens in a history, and logprobs by how many are asked for.
        logprobs = vocab if self._on_gpu else min(20, vocab)
        history = min(worker.max_length, vocab) if self._on_gpu else 1
        self._sample(count, replace(_COSTLIEST, logprobs=logprobs), history)
        # A prompt's logprobs are taken in whole groups, however few the requests.
        hidden = self._step_rows(min(ROWS_AT_ONCE, worker.max_tokens))
        group = hidden[:ROWS_AT_ONCE].clone()
        LogprobRows(worker.logits(group), group.new_zeros(len(group), dtype=torch.int64), [logprobs])

    def _sample(self, count: int, sampling: Sampling, history: int = 1) -> None:
        worker = self._worker
        hidden = self._step_rows(count)  # A full step's hidden states are still held while its tokens are drawn.
        # Each group of rows is edited by itself, so those after the first cannot raise the peak.
        # One request stands for many rows: the device does the same work, and the host reads one history.
        first = self._drawing(sampling, history)
        later = self._drawing(Sampling(), 1)
        requests = [first if row < ROWS_AT_ONCE else later for row in range(count)]
        try:
            worker.sampler.sample(worker.logits(hidden[:count].clone()), requests)
        finally:
            worker.sampler.release(first)

    def _drawing(self, sampling: Sampling, length: int) -> Request:
        rules = TokenRules(sampling, self._worker.model.config.vocab_size, frozenset())
        tokens = list(range(length))
        return Request(token_ids=tokens, prompt_length=length, max_length=length + 1, sampling=sampling, rules=rules)

    def _pool(self, count: int, task: str) -> None:
        model, hidden, requests = self._worker.model, self._step_rows(count), []
        for rows in hidden.tensor_split(count):
            reader = PoolingReader(model, Pooling(task, "mean", normalize=True), len(rows))
            reader.read(StepOutputs(rows, {}), slice(None), self._worker.logits)
            reader.next = reader.end
            requests.append(Request(token_ids=[], prompt_length=len(rows), max_length=len(rows), readers=(reader,)))
        PooledRows(model, requests)

    def _measure(self, kind: str, size: int, run: Callable[[], object], setting: str) -> DummyRun:
        device, start = self._worker.device, time.perf_counter()
        if self._on_gpu:
            torch.cuda.reset_peak_memory_stats(device)
            before = torch.cuda.memory_allocated(device)
        try:
            held = self._straddling_rows()
            held_bytes = held.nbytes
            run()
            del held
        except (RuntimeError, MemoryError) as error:
            # torch's allocator for the CPU raises a plain RuntimeError.
            if not isinstance(error, torch.OutOfMemoryError | MemoryError) and "allocate memory" not in str(error):
                raise
            raise ConfigError(f"The dummy {kind} run of size {size} ran out of memory. Lower {setting}.") from None
        if self._on_gpu:
            torch.cuda.synchronize(device)
            peak = torch.cuda.max_memory_allocated(device)
            self.working_bytes = max(self.working_bytes, peak - before)
            if kind == "forward":
                self.full_step_bytes = peak - before - held_bytes
        else:
            peak = peak_resident_bytes()
        self._phases.end(f"warm-up: {kind}")
        self.report.append(DummyRun(kind, size, time.perf_counter() - start, peak))
        return self.report[-1]
