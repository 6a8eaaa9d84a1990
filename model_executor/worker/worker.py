"""One device's share of the model, its cache and its graphs, and the forward pass that every rank runs."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model_executor.cache.layout import CacheLayout
from model_executor.config.settings import Settings
from model_executor.core.batch import StepOutputs, StepShape
from model_executor.core.prompt import Span
from model_executor.core.request import CachedSequence, Chunk, Request
from model_executor.kernels import invariant
from model_executor.kernels.backend import using
from model_executor.kernels.launch import is_compiling
from model_executor.models import Model
from model_executor.weights.packed_weight import count_weights
from model_executor.weights.sharding import Shard
from model_executor.worker.adapters import Adapters
from model_executor.worker.draw_graphs import DrawGraphs
from model_executor.worker.graphs import Graphs, GraphShapes
from model_executor.worker.inputs import Chunks, StepInputs, count_decodes
from model_executor.worker.link import Link
from model_executor.worker.sampler import Draw, Sampler
from model_executor.worker.shared_prefix import MIN_LENGTH, Sharing, find_sharing
from model_executor.worker.storage import Storage
from model_executor.worker.transfer import upload


class Step(NamedTuple):
    """What the other ranks are told of a step. Its inputs go from device to device, so no host waits for a GPU."""

    shape: StepShape  # with a graph's padding
    rows: int  # without it
    used: int  # the length of the packed inputs
    graphed: bool
    looked_up: bool  # whether the rows come from the embedding table
    given: bool  # whether rank 0 then has rows that the others lack
    compiling: bool  # whether the warm-up only compiles the kernels, from this step to the next
    host_lengths: Sequence[int]
    host_shared: Sequence[int]

    @classmethod
    def from_lists(cls, shape: Sequence[Any], *rest: Any) -> Step:
        return cls(StepShape(*shape), *rest)


class Worker:
    """Starts with only the cache's units numbered 0, which is all that a dummy run needs, and gets the rest later."""

    sampler_class = Sampler

    def __init__(self, model: Model, settings: Settings, max_length: int, link: Link | None = None) -> None:
        self.model, self.max_length = model, max_length
        self.link = link or Link()
        self.invariant = settings.batch_invariant
        self.device, self.dtype = model.embed_tokens.weight.device, model.embed_tokens.weight.dtype
        self.max_tokens = min(settings.max_num_batched_tokens, settings.max_num_seqs * max_length)
        self.max_sequences = min(settings.max_num_seqs, self.max_tokens)
        self.layout = CacheLayout(self.modules(), self.dtype, fp8=settings.fp8_cache)
        self.storage = Storage(self.layout, 0, self.device)
        largest = StepShape(self.max_tokens, self.max_sequences + 1, None)
        self.inputs = StepInputs(
            largest._replace(shared=True, adapted=True),
            max_length,
            model.config.position_axes,
            self.layout.kinds,
            self.device,
        )
        self.adapters = Adapters(model, self.inputs, self.link)
        drawing = self.max_sequences if "generate" in model.tasks else 0
        self.sampler = self.sampler_class(drawing, model.config.vocab_size, self.device)
        self.side_stream = torch.cuda.Stream(self.device) if self.device.type == "cuda" else None

        self._injections = len(model.injected_layers)
        media = largest._replace(typed=model.token_type_count > 1, injected=self._injections > 0)
        layer_weights = count_weights(model.layers) // len(model.layers)
        whole = [index for index, kind in enumerate(self.layout.kinds) if kind.paged and kind.window is None]
        self._shared_kind = whole[0] if whole and max_length > MIN_LENGTH and not self.invariant else None
        # Token types choose other variants of the kernels, so then a step of text alone has them too.
        self._always_typed = self.invariant and media.typed
        shares = self._shared_kind is not None
        self.graph_shapes = GraphShapes(self.max_sequences, self.max_tokens, layer_weights, media, shares)
        self.graphs: Graphs | None = None
        self._draw_graphs = DrawGraphs(model, self.sampler, drawing)
        self._replayed: StepShape | None = None  # the last step's graph

    def modules(self) -> nn.Module:
        """All that has weights here, or keeps something in the cache."""
        return self.model

    def kernels(self) -> AbstractContextManager[None]:
        """Within this block, kernels are called in this runner's variants."""
        return using(invariant.VARIANTS if self.invariant else None)

    def step_buffers(self) -> list[Tensor]:
        """Sleep moves them too: however small, each can keep a large block of the allocator from being freed."""
        rows = () if self.graphs is None else self._graph_rows
        return [self.inputs.leading(0), self._draw_graphs.options, *(each for each in rows if each is not None)]

    def scratch(self) -> list[Tensor]:
        """The large tensors whose values no later request needs."""
        return [self.storage.block, *self.sampler.tables]

    def allocate_cache(self, slabs: int) -> None:
        """Graphs hold the cache's address, so they start only now."""
        with self.link.together("allocate_cache", slabs):
            self.storage = Storage(self.layout, slabs, self.device)
        if self.device.type == "cuda" and self._capturable:
            self.use_graphs(Graphs(self.device))

    @property
    def _capturable(self) -> bool:
        return self.model.config.causal and not self.model.uncapturable

    def extra_graph_bytes(self, full_step_bytes: int) -> int:
        """Beyond `memory.GRAPH_BYTES`. The graph of a full step keeps that step's memory to itself."""
        return full_step_bytes if self._capturable and self.graph_shapes.has_full_step else 0

    def use_graphs(self, graphs: Graphs) -> None:
        self.graphs = graphs
        self._graph_rows = self._new_rows(self.graph_shapes.most_rows, self._injections > 0)
        self._graph_rows[0].zero_()
        self.link.before_closing(graphs.captured.clear)

    @contextmanager
    def without_graphs(self) -> Iterator[None]:
        """For a caller whose hooks must see each layer run."""
        graphs, self.graphs = self.graphs, None
        try:
            yield
        finally:
            self.graphs = graphs

    def fit_adapters(self) -> bool:
        """After one was loaded. Returns whether the launches have changed, and so the graphs with adapters are gone."""
        with self.link.together("fit_adapters"):
            changed = torch.tensor([float(self.adapters.fit())], device=self.device)
            self.link.add_up(changed)  # The ranks must capture the same graphs.
            if changed.item() and self.graphs is not None:
                self.graphs.drop([key for key in self.graphs.captured if _is_adapted(key)])
            return bool(changed.item())

    def copy_unit(self, kind: int, source: int | None, target: int) -> None:
        with self.link.together("copy_unit", kind, source, target):
            self.storage.copy(kind, source, target)

    def encode_media(self, chunk: Chunk[CachedSequence]) -> None:
        """Make the rows of the images that this chunk is the first to need."""
        for span in spans_in(chunk):
            if span.rows is None and span.media is not None:
                span.rows = self.model.encode_media(**span.media)

    def forward(
        self,
        chunks: Chunks,
        rows: list[Tensor] | None = None,
        *,
        shape: StepShape | None = None,
        rehearsal: bool = False,
        width: int = 1,
    ) -> StepOutputs:
        """One pass over the chunks, of which those with one row come first.

        `rows` are each chunk's input embeddings, in place of its tokens'. Given a `shape`, the step is padded to that
        and takes no graph. A rehearsal writes to no page and counts in no tally, but does advance states.
        `width` is as in `StepShape`.
        """
        own = self.shape_of(chunks, width)
        graph = sharing = None
        if self.graphs is not None and shape is None:
            sharing = self._sharing(chunks, own)
            graph = self.graph_shapes.padded(own if sharing is None else own._replace(shared=True))
        if graph is not None:
            graph = graph._replace(adapted=True) if own.adapted else graph
            self.capture(*graph)
        shape = graph or shape or own
        used = self.inputs.pack(chunks, shape, sharing, rehearsal=rehearsal)
        fill = None
        with_spans = [chunk for chunk in chunks if chunk.sequence.spans]
        if rows is not None:
            fill = partial(_join_rows, rows, own.rows)
        elif any(any(spans_in(chunk)) for chunk in with_spans):
            fill = partial(_insert_spans, chunks)
        lengths = () if graph or width > 1 else [chunk.end for chunk in chunks]
        shared = self._shared_by_prompts(chunks[own.decodes :]) if lengths else ()
        flags = graph is not None, rows is None, fill is not None, is_compiling()
        step = Step(shape, own.rows, used, *flags, lengths, shared)
        with self.link.together("run", *step):
            return self.run(step, fill)

    def shape_of(self, chunks: Chunks, width: int = 1) -> StepShape:
        """Without padding."""
        decodes = count_decodes(chunks)
        rows = decodes + sum([chunk.end - chunk.start for chunk in chunks[decodes:]])
        typed = [chunk for chunk in chunks if chunk.sequence.token_types is not None]
        injected = self._injections > 0 and any(span.media is not None for c in chunks for span in spans_in(c))
        has_types, adapted = any(map(_has_types, typed)), self.adapters.needed_by(chunks)
        return StepShape(rows, len(chunks), decodes, has_types, injected, width=width, adapted=adapted)

    def _sharing(self, chunks: Chunks, shape: StepShape) -> Sharing | None:
        if self._shared_kind is None or shape.decodes != shape.rows or shape.typed or shape.injected:
            return None
        return find_sharing(chunks, self._shared_kind)

    def _shared_by_prompts(self, prompts: Chunks) -> Sequence[int]:
        sharing = None if self._shared_kind is None else find_sharing(prompts, self._shared_kind)
        return () if sharing is None else [sharing.length * (row in sharing.rows) for row in range(len(prompts))]

    def run(self, step: Step, fill: Callable[[Tensor, Tensor | None], None] | None = None) -> StepOutputs:
        """What all ranks do in a step. On rank 0, `fill` writes the rows that no table has."""
        shape, link = step.shape, self.link
        if link.size > 1:
            link.share(self.inputs.leading(step.used))
        embeds, injected = self._rows_of(shape) if step.graphed else self._new_rows(shape.rows, shape.injected)
        if injected is not None:
            injected.zero_()
        if step.looked_up:
            self.embed(self.inputs.token_ids(shape), embeds, self.inputs.adapters(shape))
        if fill is not None:
            fill(embeds, injected)
        if step.given:
            for rows in (embeds,) if injected is None else (embeds, injected):
                link.share(rows)
        self._replayed = shape if step.graphed else None
        if step.graphed:
            assert self.graphs is not None
            outputs = self.graphs.replay(shape)
        else:
            outputs = self._run_model(shape, embeds, injected, step.host_lengths, step.host_shared)
        return outputs if step.rows == shape.rows else outputs._replace(hidden=outputs.hidden[: step.rows])

    def capture(self, *fields: Any) -> None:
        """Capture the graph of the shape with these fields, unless that is done. No page or state changes."""
        shape = StepShape(*fields)
        assert self.graphs is not None
        if shape in self.graphs.captured:
            return
        with self.link.together("capture", *fields):
            self.inputs.pack([], shape, rehearsal=True)
            self._capture(self.graphs, shape)

    def _capture(self, graphs: Graphs, shape: StepShape) -> None:
        rows = self._rows_of(shape)
        outputs: StepOutputs

        def run() -> StepOutputs:
            nonlocal outputs
            outputs = self._run_model(shape, *rows, ())
            return outputs

        graphs.capture(shape, run)
        if self.link.size == 1 and self._draw_graphs.suits(shape):
            with self.kernels():
                self._draw_graphs.capture(graphs, shape, lambda: self._own_logits(outputs.hidden, None))

    def sample(self, hidden: Tensor, rows: list[int], requests: Sequence[Request]) -> Draw:
        """A token for each request, from its row of the last step's hidden states."""
        if len(rows) < len(hidden):
            hidden = hidden.index_select(0, upload(array("i", rows), self.device))
        elif self.graphs is not None and (draw := self._draw_graphs.draw(self.graphs, self._replayed, requests)):
            return draw
        return self.sampler.sample(self.logits(hidden, requests), requests)

    def embed(self, token_ids: Tensor, out: Tensor | None = None, slots: Tensor | None = None) -> Tensor:
        """The tokens' input embeddings, with the adapters in these slots. All ranks must call it."""
        out = self._new_rows(len(token_ids), False)[0] if out is None else out
        self._look_up(token_ids, out)
        if slots is not None and self.adapters.on_embeddings is not None:
            with self.adapters.rows.using(slots):
                self.adapters.on_embeddings.add(token_ids, out)
        return self.model.scale_tokens(out)

    def logits(self, hidden: Tensor, owners: Sequence[CachedSequence] = ()) -> Tensor:
        """[rows, hidden] -> [rows, vocabulary]. Where the ranks share the vocabulary, each gives its part.

        `owners` choose the head's adapters: the rows' sequences, each of which has equally many.
        """
        slots = self.adapters.head_slots(len(hidden), owners)
        if self.model.vocabulary is None:
            return self._own_logits(hidden, slots)
        with self.link.together("logits", len(hidden)):
            hidden = hidden.contiguous()
            self.link.share(hidden)
            if slots is not None:
                self.link.share(slots)
            return self.joined_logits(hidden, slots)

    def joined_logits(self, hidden: Tensor, slots: Tensor | None = None) -> Tensor:
        """The same, where all ranks call it with the same rows."""
        link, own = self.link, self._own_logits(hidden, slots)
        if self.model.vocabulary is None:
            return own
        widths = [Shard(rank, link.size).of(self.model.config.vocab_size).size for rank in range(link.size)]
        parts = link.gather(own if own.shape[1] == widths[0] else F.pad(own, (0, 1)))
        return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], dim=1)

    def _own_logits(self, hidden: Tensor, slots: Tensor | None) -> Tensor:
        if slots is None:
            with self.kernels():
                return self.model.logits(hidden)
        with self.adapters.rows.using(slots):
            return self.model.logits(hidden)

    def _run_model(
        self, shape: StepShape, embeds: Tensor, injected: Tensor | None,
        host_lengths: Sequence[int], host_shared: Sequence[int] = (),
    ) -> StepOutputs:  # fmt: skip
        if self._always_typed:
            shape = shape._replace(typed=True)
        batch = self.inputs.batch(shape, self.storage.layer_tensors, injected, host_lengths, host_shared)
        with self.kernels(), self.adapters.rows.using(self.inputs.adapters(shape)):
            return StepOutputs(self.model(embeds, batch), batch.outputs)

    def _new_rows(self, count: int, injected: bool) -> tuple[Tensor, Tensor | None]:
        """For the input embeddings, and for a tower's further features."""
        table = self.model.embed_tokens.weight
        further = table.new_zeros(count, self._injections, table.shape[1]) if injected else None
        return table.new_empty(count, table.shape[1]), further

    def _rows_of(self, shape: StepShape) -> tuple[Tensor, Tensor | None]:
        """Those that the graphs read. What the last step left there will do for padding."""
        embeds, injected = self._graph_rows
        return embeds[: shape.rows], injected[: shape.rows] if injected is not None and shape.injected else None

    def _look_up(self, token_ids: Tensor, out: Tensor) -> None:
        table, vocabulary = self.model.embed_tokens.weight, self.model.vocabulary
        if vocabulary is None:
            torch.index_select(table, 0, token_ids, out=out)
            return
        wanted = token_ids - vocabulary.start
        own = wanted.clamp(0, len(table) - 1)
        torch.index_select(table, 0, own, out=out).masked_fill_((own != wanted)[:, None], 0)
        self.link.add_up(out)


def spans_in(chunk: Chunk[CachedSequence]) -> Iterator[Span]:
    return (span for span in chunk.sequence.spans if span.start < chunk.end and chunk.start < span.end)


def _is_adapted(key: Any) -> bool:
    """A graph's key is its step's shape, or ends with that."""
    return (key if isinstance(key, StepShape) else key[-1]).adapted


def _has_types(chunk: Chunk[CachedSequence]) -> bool:
    types = chunk.sequence.token_types
    return types is not None and chunk.start < len(types) and bool(types[chunk.start : chunk.end].any())


def _join_rows(rows: list[Tensor], count: int, embeds: Tensor, _: Tensor | None) -> None:
    torch.cat(rows, out=embeds[:count])


def _insert_spans(chunks: Chunks, embeds: Tensor, injected: Tensor | None) -> None:
    first_row, width = 0, embeds.shape[1]
    for chunk in chunks:
        for span in spans_in(chunk):
            assert span.rows is not None
            start, end = max(span.start, chunk.start), min(span.end, chunk.end)
            rows = span.rows[start - span.start : end - span.start]
            place = slice(first_row + start - chunk.start, first_row + end - chunk.start)
            embeds[place] = rows[:, :width]
            if injected is not None and span.media is not None:
                injected[place] = rows[:, width:].unflatten(1, (-1, width))
            if span.media is not None and end == span.end:
                span.rows = None
        first_row += chunk.end - chunk.start
