"""Holds an output to a JSON schema, with llguidance."""

from __future__ import annotations

import math
from collections.abc import Collection
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from model_executor.runner.transfer import upload
from model_executor.types.errors import RequestError
from model_executor.types.params import LogitsProcessor


class Grammars:
    def __init__(self, tokenizer: Any, vocab_size: int, end_tokens: Collection[int]) -> None:
        self._tokenizer, self._vocab_size, self._end_tokens = tokenizer, vocab_size, end_tokens

    @cached_property
    def _vocabulary(self) -> Any:
        """Takes about a second to build, so it waits for the first schema."""
        from llguidance.hf import from_tokenizer

        if self._tokenizer is None or not self._end_tokens:
            raise RequestError("json_schema needs a model with a tokenizer and an end-of-sequence token.")
        size = max(self._vocab_size, len(self._tokenizer))
        return from_tokenizer(self._tokenizer, n_vocab=size, eos_token=sorted(self._end_tokens))

    def processor(self, schema: dict[str, Any]) -> LogitsProcessor:
        """Bans every token that would leave the schema. Once the value is complete, only an end token is left."""
        from llguidance import LLMatcher

        try:
            # With free whitespace, a small model can fill its whole output with it.
            layout: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
            grammar = LLMatcher.grammar_from_json_schema(schema, defaults=layout)
        except ValueError as error:
            raise RequestError(f"json_schema cannot be enforced: {error}") from None
        matcher, consumed = LLMatcher(self._vocabulary, grammar, log_level=0), 0
        if matcher.is_error():
            raise RequestError(f"json_schema cannot be enforced: {matcher.get_error()}")

        def constrain(new_ids: list[int], logits: Tensor) -> Tensor:
            nonlocal consumed
            if not matcher.is_stopped():
                matcher.consume_tokens(new_ids[consumed:])
            consumed = len(new_ids)
            allowed = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
            if matcher.is_error():
                raise RequestError(f"json_schema cannot be enforced: {matcher.get_error()}")
            return logits.masked_fill(upload(allowed[: len(logits)] == 0, logits.device), -math.inf)

        return constrain
