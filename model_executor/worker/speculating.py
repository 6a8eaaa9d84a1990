"""A worker whose steps can draft tokens and verify them.

The host does not know yet how many drafts the last step has accepted. It packs each sequence as if none was, and the
device moves it on. A rejected draft leaves only rows of pages past the sequence's end, which the next step overwrites.
"""

from __future__ import annotations

from array import array
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from model_executor.config.settings import Settings
from model_executor.core.batch import Batch, StepOutputs, StepShape
from model_executor.core.errors import ConfigError
from model_executor.core.request import Chunk, Request
from model_executor.models import Model
from model_executor.weights.sharding import speaks_for_its_forward
from model_executor.worker.drafters import Drafter, Drafting, Fed, Limits
from model_executor.worker.drafters.base import dense
from model_executor.worker.graphs import Graphs
from model_executor.worker.inputs import Chunks
from model_executor.worker.link import Link
from model_executor.worker.sampler import Draw
from model_executor.worker.transfer import staged
from model_executor.worker.verifier import NO_DRAFT, Verdict, Verifier
from model_executor.worker.worker import Step, Worker

_MOST_ROWS = 512  # of a step with drafts. A larger one is bound by arithmetic, so its further rows are not free.
_AUTO_TOKENS = 4


def make_worker(
    model: Model, drafter: Drafter | None, settings: Settings, max_length: int, link: Link | None = None
) -> Worker:
    if drafter is None:
        return Worker(model, settings, max_length, link)
    return SpeculatingWorker(model, drafter, settings, max_length, link)


class SpeculatingWorker(Worker):
    sampler: Verifier
    sampler_class = Verifier

    def __init__(self, model: Model, drafter: Drafter, settings: Settings, max_length: int, link: Link | None) -> None:
        self.drafter = drafter
        super().__init__(model, settings, max_length, link)
        self.adapts = settings.speculation["method"] == "auto"
        #: For each number of drafts that a step may have, the most sequences that it then takes.
        self.most_sequences = self._sequences_by_drafts(settings.speculation.get("tokens"))
        for drafts, sequences in self.most_sequences.items():
            self.graph_shapes.add_width(drafts + 1, sequences)
        self._drafting_layers = [layer for layer in drafter.modules() if layer in self.layout.layers]
        self._stateful_layers = self._layers_with_states()
        for layer in self._stateful_layers:
            layer.allow_drafts(max((drafts + 1) * count for drafts, count in self.most_sequences.items()))
        drafter.reserve(model, Limits(self.max_sequences, self.max_tokens, max_length))

        ints = partial(torch.zeros, dtype=torch.int32, device=self.device)
        self._drafts = ints(self.max_sequences, max(self.most_sequences))
        self._accepted = ints(self.max_sequences + 1)  # for each row of the last draw, and 0 for no row
        self._last_rows, self._following = ints(self.max_sequences + 1), ints(self.max_tokens)
        self._verified = False  # whether the last draw came from a step with drafts
        self._behind = 0  # the leading sequences of a step without drafts that may have accepted some before it
        self._drafting: list[Request] = []  # those of a step with drafts, while rank 0 launches it
        self._step: Step | None = None  # the last one

    def modules(self) -> nn.Module:
        return nn.ModuleDict({"model": self.model, "drafter": self.drafter})

    def step_buffers(self) -> list[Tensor]:
        own = (buffer for module in (self.drafter, *self._stateful_layers) for buffer in module.buffers())
        return [*super().step_buffers(), *own]

    def _sequences_by_drafts(self, tokens: int | None) -> dict[int, int]:
        most = tokens or (_AUTO_TOKENS if self.adapts else self.drafter.usual_tokens)
        counts = [count for count in (1, 2, 4, 8) if count < most and self.adapts]
        rows = min(self.max_tokens, _MOST_ROWS)
        if most >= min(rows, self.max_length):
            raise ConfigError(
                f"speculation.tokens is {most}, so max_num_batched_tokens and max_model_len must be more than that."
            )
        return {drafts: min(rows // (drafts + 1), self.max_sequences) for drafts in (*counts, most)}

    def _layers_with_states(self) -> list[Any]:
        kinds = self.layout.kinds
        layers = [layer for layer, specs in self.layout.layers.items() if not all(kinds[i].paged for i, _ in specs)]
        for layer in layers:
            if layer in self._drafting_layers or not speaks_for_its_forward(layer, "keep_rows"):
                raise ConfigError(
                    f"speculation is set, but {type(layer).__name__} keeps a state that a rejected draft would change."
                )
        return layers

    # On rank 0

    def forward_plainly(self, chunks: Sequence[Chunk[Request]]) -> StepOutputs:
        self._behind = sum(chunk.end - chunk.start == 1 for chunk in chunks) if self._verified else 0
        try:
            return self.forward(chunks)
        finally:
            self._behind = 0

    def forward_with_drafts(
        self, chunks: Sequence[Chunk[Request]], drafts: int, *, rehearsal: bool = False
    ) -> StepOutputs:
        """Each chunk has one row, and gets so many more. `verify` and `finish` must follow."""
        wide = [Chunk(chunk.sequence, chunk.start, chunk.end + drafts) for chunk in chunks]
        self._drafting = [chunk.sequence for chunk in chunks]
        try:
            return self.forward(wide, width=drafts + 1, rehearsal=rehearsal)
        finally:
            self._drafting = []

    def shares_prefix(self, chunks: Sequence[Chunk[Request]]) -> bool:
        """Whether a step without drafts would read a long prefix once for many of these one-row chunks."""
        return self.graphs is not None and self._sharing(chunks, self.shape_of(chunks)) is not None

    def verify(self, hidden: Tensor, requests: Sequence[Request], limits: Sequence[int]) -> Verdict:
        drafts = self._drafts[: len(requests), : len(hidden) // len(requests) - 1]
        return self.sampler.verify(self.logits(hidden, requests), requests, drafts, limits)

    def keep_accepted(self, draw: Draw) -> None:
        """For the step's own `finish`, and for the next step."""
        if isinstance(draw, Verdict):
            self._accepted[: len(draw.accepted)] = draw.accepted
        elif self._verified:
            self._accepted.zero_()
        self._verified = isinstance(draw, Verdict)

    def finish(self, chunks: Chunks, draw: Draw | None, *, resting: bool = False) -> None:
        """After the draw, and before the inputs keep its tokens: states advance, and the drafter sees the step's rows.

        A drafter that is `resting` is spared them. Its pages then get zeros, so that it can go on later.
        """
        if isinstance(draw, Verdict):
            if self._drafting_layers:
                self._following[: draw.drawn.numel()] = draw.drawn.flatten()
            elif not self._stateful_layers:
                return
        elif not self._drafting_layers:
            return
        elif not resting:
            self._send_following(chunks, draw)
        task = "rest" if resting and not isinstance(draw, Verdict) else "follow"
        with self.link.together("finish_step", task):
            self.finish_step(task)

    def _send_following(self, chunks: Chunks, draw: Draw | None) -> None:
        following, ends = array("i"), {}
        for chunk in chunks:
            tokens = chunk.sequence.token_ids[chunk.start + 1 : chunk.end + 1]
            following.fromlist(tokens + [0] * (chunk.end - chunk.start - len(tokens)))
            ends[chunk.sequence] = len(following)
        self._following[: len(following)].copy_(staged(following, self.device), non_blocking=True)
        if draw is not None:
            last_rows = self._last_rows[: len(draw.requests)]
            last_rows.copy_(staged(array("i", [ends[each] - 1 for each in draw.requests]), self.device), True)
            self._following[last_rows] = draw.tokens

    # On all ranks

    def run(self, step: Step, fill: Callable[[Tensor, Tensor | None], None] | None = None) -> StepOutputs:
        self._step = step
        if step.shape.width > 1:
            self.drafter.prepare(self._drafting, self._verified)
            self.link.share(self.inputs.leading(step.used))
            self._launch("propose", step)
        elif self._behind:
            self.inputs.catch_up(step.shape, self._behind, self._accepted)
        return super().run(step, fill)

    def finish_step(self, task: str) -> None:
        assert self._step is not None
        if task == "follow":
            for tensor in (self._accepted, self._last_rows, self._following[: self._step.shape.rows]):
                self.link.share(tensor)
        self._launch(task, self._step)

    def _launch(self, task: str, step: Step) -> None:
        if step.graphed:
            assert self.graphs is not None
            self.graphs.replay((task, step.shape))
        else:
            self._do(task, step.shape, step.host_lengths)

    def _do(self, task: str, shape: StepShape, host_lengths: Sequence[int] = ()) -> None:
        work = {"propose": self._propose, "follow": self._follow, "rest": self._rest}[task]
        work(shape, self.inputs.batch(shape, self.storage.layer_tensors, None, host_lengths))

    def _capture(self, graphs: Graphs, shape: StepShape) -> None:
        def capture(task: str) -> None:
            graphs.capture((task, shape), partial(self._do, task, shape))

        if shape.width > 1:
            self.drafter.prepare([], False)
            capture("propose")
        super()._capture(graphs, shape)
        if self._drafting_layers or (self._stateful_layers and shape.width > 1):
            capture("follow")
        if self._drafting_layers and self.adapts and shape.width == 1:
            capture("rest")

    def _propose(self, shape: StepShape, batch: Batch) -> None:
        inputs = self.inputs
        inputs.catch_up(shape, shape.sequences, self._accepted)
        tokens = dense(inputs.token_ids(shape)[:: shape.width])
        drafts = self.drafter.propose(Drafting(self, batch, tokens, inputs.origins(shape)))
        ids = self._known(drafts)
        inputs.draft_ids(shape).copy_(ids)
        self._drafts[: shape.sequences, : shape.width - 1] = torch.where(ids == drafts, drafts, NO_DRAFT)

    def _follow(self, shape: StepShape, batch: Batch) -> None:
        count = shape.sequences
        if shape.width > 1:
            accepted = self._accepted[:count].clamp(max=shape.width - 1)  # Padding has the numbers of earlier steps.
            for layer in self._stateful_layers:
                layer.keep_rows(batch, accepted)
            last_rows = batch.sequences.starts[:-1] + accepted
        else:
            last_rows = self._last_rows[: min(count, self.max_sequences)].clamp(max=shape.rows - 1)
        if self._drafting_layers:
            following = self._known(self._following[: shape.rows])
            self.drafter.follow(Fed(self, batch, self.inputs.token_ids(shape), following, last_rows))

    def _rest(self, shape: StepShape, batch: Batch) -> None:
        for layer in self._drafting_layers:
            for kind, tensors in batch.layer_tensors[layer]:
                slots = batch.places[kind].slots.long()
                for tensor in tensors:
                    tensor.view(torch.uint8).index_fill_(0, slots, 0)

    def _known(self, tokens: Tensor) -> Tensor:
        """A failed draw and a missing draft are negative, and yet their rows are fed."""
        return tokens.clamp(0, self.model.config.vocab_size - 1)
