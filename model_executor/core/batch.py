"""One forward pass, as named data: its shape, what layers may read of it, and what it gives back."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from model_executor.core.errors import ConfigError

if TYPE_CHECKING:
    from torch import Tensor

SHARED_STEP = 64  # A shared prefix is a multiple of so many positions.


class StepShape(NamedTuple):
    """All that a step's launches depend on. Steps of one shape can share a CUDA graph."""

    rows: int
    sequences: int
    decodes: int | None  # The first so many sequences have one row each. None means that only the device knows.
    typed: bool = False  # whether it has `token_types`
    injected: bool = False  # whether it has `injected` features
    shared: bool = False  # whether it has a `SharedPrefix`
    width: int = 1  # Above 1, the step verifies drafts: each sequence has so many rows, its last token's and theirs.
    adapted: bool = False  # whether any row may have an adapter


class SharedPrefix(NamedTuple):
    """Leading positions that several sequences hold in the same pages, in a step where every sequence has one row."""

    lengths: Tensor  # [sequences]: the prefix's length for those that share it, and 0 for the others
    holder: Tensor  # [1]: one of those that share it


@dataclass(frozen=True)
class Sequences:
    """How a step's rows, packed end to end, belong to its sequences. All tensors are int32.

    In a CUDA graph, the last sequences only pad the step. Some of those have no rows.
    """

    starts: Tensor  # [sequences + 1]: sequence i has rows starts[i] to starts[i + 1]
    lengths: Tensor  # [sequences]: positions so far, this step's included
    counts: Tensor  # [2]: the leading sequences of one row each, and all but those that pad a step of mixed rows
    ticket: Tensor  # [1]: a zero that a kernel may count with, if it leaves a zero
    decodes: int | None  # as in `StepShape`
    host_lengths: Sequence[int] = ()  # `lengths` without asking the device; empty in a CUDA graph
    shared: SharedPrefix | None = None
    width: int = 1  # as in `StepShape`
    host_shared: Sequence[int] = ()  # if several prompts share a prefix: for each prompt, that one's length or 0


class Places(NamedTuple):
    """Where a step's sequences lie in the tensors of one kind of cache."""

    slots: Tensor  # for pages, [tokens]: the row that each token writes. For a state, [sequences].
    page_starts: Tensor | None = None  # [sequences]: where each sequence's pages begin in `pages`
    pages: Tensor | None = None  # Page p is the rows from p * PAGE_SIZE on. Those behind a window are 0.


class LayerCache(NamedTuple):
    """A layer's tensors [slots, *shape], and the step's `Places` in them."""

    tensors: tuple[Tensor, ...]
    slots: Tensor
    page_starts: Tensor | None = None
    pages: Tensor | None = None


#: For each layer, and each of its specs: the number of that kind of cache, and the layer's tensors.
LayerTensors = Mapping[Any, Sequence[tuple[int, tuple["Tensor", ...]]]]


@dataclass(frozen=True)
class Batch:
    """Everything a layer may read besides its input and its weights."""

    # [axes, tokens]. 3-D RoPE has three axes: time, height and width. A RoPE that stretches with the sequence has two:
    # the position, and the last one of the sequence when the token joined it. Any other model has one.
    positions: Tensor
    sequences: Sequences
    token_types: Tensor | None = None  # [tokens] of 0 or 1; None when the host knows that all are 0
    injected: Tensor | None = None  # [tokens, layers, hidden]: a tower's further features; None without an image
    live_rows: Tensor | None = None  # [1]: the leading rows that count, which padding and dummy runs do not
    places: Sequence[Places] = ()
    layer_tensors: LayerTensors = field(default_factory=dict)
    outputs: dict[str, dict[Any, Tensor]] = field(default_factory=dict)
    memo: dict[Any, Any] = field(default_factory=dict)  # what one layer has worked out for this step, for the others

    def cache(self, layer: Any, index: int = 0) -> LayerCache:
        """What the layer keeps. `index` chooses among the specs of a layer that has several."""
        try:
            kind, tensors = self.layer_tensors[layer][index]
        except LookupError:
            name = type(layer).__name__
            raise ConfigError(f"{name} has no cache {index}: its cache_spec() must say what it keeps.") from None
        return LayerCache(tensors, *self.places[kind])

    def record(self, name: str, layer: Any, rows: Tensor) -> None:
        """Make a layer's tensor [tokens, ...] an output of the step. Nothing is copied."""
        self.outputs.setdefault(name, {})[layer] = rows


class StepOutputs(NamedTuple):
    """The next step may overwrite these."""

    hidden: Tensor  # [rows, hidden], after the final norm
    named: Mapping[str, Mapping[Any, Tensor]]  # what layers have recorded; it may have rows of padding
