"""Holds an output to a JSON schema, with llguidance."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Collection
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from model_executor.runner.transfer import upload
from model_executor.types.errors import RequestError
from model_executor.types.params import LogitsProcessor

# With free whitespace, a small model can fill its whole output with it.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# Forcing would tokenise a schema's fixed text, and make a special token of a "</s>" in it, which no schema allows.
_OPTIONS = '%llguidance {"no_forcing": true}'
# llguidance's errors also give a place in our grammar, its source, and the parser's state.
_AROUND_CAUSE = re.compile(r"^at \d+\(\d+\): |\n( +\d+ \| |<state>).*", re.DOTALL)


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

    def processor(self, schema: dict[str, Any], *, inside_text: bool = False) -> LogitsProcessor:
        """Bans every token that would leave the schema. Once the value is complete, only an end token is left.

        With `inside_text`, the value is a line of a longer text, after which anything goes. No ids start a new value.
        """
        from llguidance import LLMatcher

        start = r'"\n"? value "\n"' if inside_text else "value"
        grammar = f"{_OPTIONS}\nstart: {start}\nvalue: %json {json.dumps({'x-guidance': _LAYOUT} | schema)}"
        matcher, consumed = LLMatcher(self._vocabulary, grammar, log_level=0), 0
        _allowed(matcher)  # A schema that only refers to itself compiles, but allows no first token.

        def constrain(new_ids: list[int], logits: Tensor) -> Tensor:
            nonlocal consumed
            if consumed and not new_ids:
                matcher.reset()
            elif not matcher.is_stopped():
                matcher.consume_tokens(new_ids[consumed:])
            consumed = len(new_ids)
            if inside_text and matcher.is_accepting():
                return logits
            return logits.masked_fill(upload(_allowed(matcher)[: len(logits)] == 0, logits.device), -math.inf)

        return constrain


def _allowed(matcher: Any) -> np.ndarray:
    """1 for each token that may come next."""
    bits = matcher.compute_bitmask()
    if matcher.is_error():
        cause = _AROUND_CAUSE.sub("", matcher.get_error()).replace("NoExtensionBias", "no value satisfies it")
        raise RequestError(f"json_schema cannot be enforced: {cause}")
    return np.unpackbits(np.frombuffer(bits, np.uint8), bitorder="little")
