"""Tokenises texts and pairs for a model that was made to pool, and cuts long ones as sentence-transformers does."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import accumulate, groupby
from typing import Any

import numpy as np

from model_executor.types.model_config import PoolingConfig

Encoded = tuple[list[int], list[int], bool]  # token ids, segments, and whether the text was cut

_CHARACTERS_AT_ONCE = 2**20  # While it is tokenised, a text takes hundreds of bytes a character.


class Cutter:
    def __init__(self, tokenizer: Any, config: PoolingConfig, limit: int) -> None:
        self._prefix, self._case = config.prompt, str.lower if config.lower_case else str
        # Truncation is a tokenizer's state, so the one that other threads use cannot be given any.
        self._cutting = _copy(tokenizer.backend_tokenizer)
        self._cutting.no_padding()
        self._cutting.enable_truncation(limit, direction=tokenizer.truncation_side)

    def encode(self, texts: Mapping[int, str], query: str | None) -> Iterator[tuple[int, Encoded]]:
        """With a query, each text is the second of a pair. Texts share calls to all cores."""
        prefix, case = self._prefix, self._case
        ends = dict(zip(texts, accumulate(map(len, texts.values())), strict=True))
        for _, members in groupby(texts, lambda index: ends[index] // _CHARACTERS_AT_ONCE):
            group = list(members)
            if query is None:
                encodings = self._cutting.encode_batch_fast([case(prefix + texts[index]) for index in group])
            else:
                encodings = self._pairs(case(prefix + query), [case(texts[index]) for index in group])
            yield from zip(group, [(e.ids, e.type_ids, bool(e.overflowing)) for e in encodings], strict=True)

    @cached_property
    def _uncut(self) -> Any:
        copy = _copy(self._cutting)
        copy.no_truncation()
        return copy

    def _pairs(self, query: str, documents: list[str]) -> Iterator[Any]:
        """The tokenizer would pair every piece that it cuts from one text with every piece of the other.

        So both are shortened first, but the longer stays the longer, which leaves the tokenizer's cut as it was.
        """
        first, *seconds = self._uncut.encode_batch_fast([query, *documents], add_special_tokens=False)
        rule, length = self._cutting.truncation, len(first)

        def shorten(encoding: Any, extra: int) -> Any:
            for size in (extra + 1, extra):  # The second cut drops the pieces that the first has kept.
                encoding.truncate(rule["max_length"] + size, direction=rule["direction"])
            return encoding

        shorten(first, 1)
        for second in seconds:
            yield self._cutting.post_process(first, shorten(second, 1 + int(np.sign(len(second) - length))))


def _copy(backend: Any) -> Any:
    return type(backend).from_str(backend.to_str())
