"""A sequence in the KV cache, a request on its way through the engine, and one step's share of either."""

from __future__ import annotations

import math
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from hashlib import sha256
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from model_executor.core.batch import StepOutputs
from model_executor.core.params import LogitsProcessor, Sampling
from model_executor.core.prompt import ModelInputs
from model_executor.core.results import FinishReason, Logprobs
from model_executor.core.token_rules import Biases, Ngrams, TokenRules

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(eq=False, kw_only=True, slots=True)
class CachedSequence(ModelInputs):
    """Model inputs that grow, and what the cache holds of their first `computed` positions."""

    tables: list[array[int]] = field(default_factory=list)  # its units of each kind; the cache manager fills them
    reach: int = 0  # It can be fed up to this position without asking the cache manager.
    computed: int = 0  # counts the passes that are still running on the device
    pending_row: int | None = None  # The next token is this row of the last draw, and still on the device.
    position_shift: int = 0  # RoPE position minus index, past the end of `positions`
    adapter: int = 0  # its slot on the device; 0 for the model itself


class RowReader(Protocol):
    """Something that wants the outputs of positions [next, end), each once, in order."""

    next: int
    end: int

    def read(self, outputs: StepOutputs, rows: slice, logits: Callable[[Tensor], Tensor]) -> None:
        """Take these rows, which are those from position `next` on. `logits` turns hidden states into logits."""


class TextWatcher(Protocol):
    """Follows a request's text, and knows when a stop string has ended it."""

    stopped: bool

    def push(self, token_id: int, *, may_stop: bool = True) -> None: ...

    def finish(self) -> None: ...


@dataclass(eq=False, kw_only=True, slots=True)  # Without slots, Python is slow to read so many attributes.
class Request(CachedSequence):
    """`token_ids` holds the prompt and then the output. Without `sampling`, its one reader pools it."""

    prompt_length: int
    max_length: int  # of prompt and output together
    sampling: Sampling | None = None
    rules: TokenRules | None = None  # with `sampling`
    ngrams: Ngrams | None = None  # with its `no_repeat_ngram_size`
    min_new_tokens: int = 0
    packed_options: bytes = b""  # The sampler keeps `key` and `sampling` here, as its kernel takes them.
    plain: bool = False  # The sampler has found that, from now on, its draws need nothing else.
    key: int = 0  # 64 bits that decide its random draws
    processors: tuple[LogitsProcessor, ...] = ()
    readers: tuple[RowReader, ...] = ()
    cut: bool = False  # Its text was longer than `prompt_length`.

    salt: bytes = b""  # Requests share cached prefixes only if theirs are equal.
    shares_prompt: bool = False  # with other samples, which it does even without `prefix_caching`
    page_salts: dict[int, bytes] = field(default_factory=dict)  # what decides a page's content besides its tokens
    page_keys: list[bytes] = field(default_factory=list)
    page_hash: Any = field(default_factory=sha256)  # of all the pages that have a key
    offered: int = 0  # pages that were offered to the prefix cache
    save_points: Sequence[int] = ()  # A chunk ends at each of these positions, and the states are saved there.
    last_answer_save: bytes = b""  # the key of the states that were saved last within the answer
    tainted: bool = False  # Its pages may hold NaN, and no more are offered.
    cached_tokens: int | None = None  # None until it is first scheduled
    started: float | None = None  # when that was, by `time.monotonic`
    drafted_tokens: int = 0
    accepted_tokens: int = 0

    logprobs: list[Logprobs] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    error: str | None = None
    refusal: str | None = None  # the error, if its own options caused it
    turned_away: bool = False  # It was held back, and the runner has then become unavailable.
    on_advance: Callable[[Request], None] | None = None  # after each new token and at its end, on the stepping thread

    @property
    def known(self) -> int:
        """Positions whose input exists, on the host or on the device."""
        return len(self.token_ids) + (self.pending_row is not None)

    @property
    def generated(self) -> int:
        return len(self.token_ids) - self.prompt_length

    @property
    def given_positions(self) -> list[int]:
        """Those of given embeddings, where the ids mean nothing."""
        return [position for span in self.spans if span.media is None for position in range(span.start, span.end)]

    @property
    def end_tokens(self) -> frozenset[int]:
        return frozenset() if self.rules is None else self.rules.end_tokens

    @property
    def forced_tokens(self) -> list[int]:
        """The next token must be one of these, if there are any."""
        assert self.rules is not None
        return self.rules.forced_last if len(self.token_ids) + 1 == self.max_length else []

    @property
    def has_step_rules(self) -> bool:
        """Whether the next token may have `step_biases` or `forced_tokens`."""
        rules, generated = self.rules, len(self.token_ids) - self.prompt_length
        assert rules is not None
        if rules.follows_tokens or generated < self.min_new_tokens:
            return True
        return bool((not generated and len(rules.first_bans.tokens)) or (rules.forced_last and self.forced_tokens))

    def step_biases(self) -> list[Biases]:
        """Those of the next token alone, beside the constant ones."""
        assert self.rules is not None
        biases = self.rules.after(self.token_ids)
        if self.generated == 0:
            biases.append(self.rules.first_bans)
        if self.generated < self.min_new_tokens:
            biases.append(self.rules.early_bans)
        if self.ngrams is not None:
            biases.append(Biases.banning(self.ngrams.repeats(self.token_ids)))
        return biases

    def bans_all(self, candidates: NDArray[Any]) -> bool:
        """Whether its options rule out, as the next token, each one that this mask of the vocabulary marks."""
        assert self.rules is not None
        bans = [biases.tokens[biases.values == -math.inf] for biases in (self.rules.constant, *self.step_biases())]
        if sum(map(len, bans)) < np.count_nonzero(candidates):
            return False
        left = candidates.astype(bool)
        left[np.concatenate(bans)] = False
        return not left.any()

    @property
    def skippable(self) -> int:
        """Leading positions whose hidden states nobody needs, so that the prefix cache may supply them."""
        return min([self.known - 1, *(reader.next for reader in self.readers if reader.next < reader.end)])


S = TypeVar("S", bound=CachedSequence, covariant=True)


@dataclass(slots=True, eq=False)
class Chunk(Generic[S]):
    """Positions [start, end) of a sequence, to be fed in one pass."""

    sequence: S
    start: int
    end: int
