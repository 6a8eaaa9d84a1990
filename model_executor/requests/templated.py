"""Texts to pool that sentence-transformers sends through the chat template, and cuts with the template's end kept."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import takewhile
from typing import Any

from model_executor.core.errors import CheckpointError, RequestError
from model_executor.core.model_config import PoolingConfig
from model_executor.core.values import first_line
from model_executor.requests.cutting import Cutter, Tokenized, room_for_text

_ROLES = {1: ("user",), 2: ("query", "document")}
_FILLERS = ("0", "1 2 3 4")  # What follows both alike is the template's own.
# Where the files give no format, the library takes a template with one of these to want lists of parts.
_SIGNS_OF_PARTS = ("content[0]", ".type", "'type'", '"type"', "item.type", "message.content[")


class TemplateCutter(Cutter):
    """The template gives all the special tokens. Its result is the first of a `Tokenized`'s texts, also for a pair."""

    def __init__(self, tokenizer: Any, config: PoolingConfig, limit: int, template: str | None) -> None:
        """`template` is the setting."""
        super().__init__(tokenizer, config, limit)
        assert config.messages is not None
        self._tokenizer = tokenizer
        self._template = template
        self._endings: dict[int, list[int]] = {}
        self._variables = config.messages.variables
        used = template or tokenizer.chat_template
        if not used:
            raise CheckpointError(
                "The sentence-transformers files send texts through a chat template, but the checkpoint's is missing "
                "or empty. Set chat_template."
            )
        wants_parts = not isinstance(used, str) or any(sign in used for sign in _SIGNS_OF_PARTS)
        self._as_parts = wants_parts if config.messages.as_parts is None else config.messages.as_parts

    def tokenize(self, texts: Mapping[int, str], query: str | None) -> Iterator[tuple[int, Tokenized]]:
        if query is not None and not self._shows_pairs:
            raise RequestError(
                "The chat template leaves out the role query or document, so it cannot score a pair. Set chat_template."
            )
        first = [] if query is None else [query]
        rendered = {index: self._render([*first, text]) for index, text in texts.items()}
        wholes = self._in_groups(rendered)
        if query is None:
            return wholes
        return ((index, Tokenized((*whole.texts, []), (*whole.lengths, 0))) for index, whole in wholes)

    def length(self, tokenized: Tokenized) -> int:
        return tokenized.lengths[0]

    def assemble(self, tokenized: Tokenized, limit: int) -> tuple[list[int], list[int]]:
        ids = tokenized.texts[0]
        if self.length(tokenized) >= limit:
            ids = self._ending_with(self._ending(len(tokenized.texts)), ids, limit)
        return ids, [0] * len(ids)

    def cut_ids(self, ids: list[int], limit: int) -> list[int]:
        ending = self._ending(1)
        return self._ending_with(ending if ids[len(ids) - len(ending) :] == ending else [], ids, limit)

    def _ending_with(self, ending: list[int], ids: list[int], limit: int) -> list[int]:
        return self._keep(ids, limit)[: room_for_text(limit, len(ending))] + ending

    def _render(self, texts: Sequence[str]) -> str:
        turns = [*([("system", self._prefix)] if self._prefix else []), *zip(_ROLES[len(texts)], texts, strict=True)]
        messages = [
            {"role": role, "content": [{"type": "text", "text": text}] if self._as_parts else text}
            for role, text in turns
        ]
        arguments = {"chat_template": self._template, **self._variables}
        try:
            return str(self._tokenizer.apply_chat_template(messages, tokenize=False, **arguments))
        except Exception as error:  # A template fails in any way it likes.
            raise RequestError(f"The chat template refused the text: {first_line(error)}") from error

    @cached_property
    def _shows_pairs(self) -> bool:
        one, other = _FILLERS
        return len({self._render(pair) for pair in ((one, one), (one, other), (other, one))}) == 3

    def _ending(self, count: int) -> list[int]:
        """The tokens that the template puts after so many texts."""
        if count not in self._endings:
            rendered = (self._render([filler] * count) for filler in _FILLERS)
            first, second = (self._backend.encode(text, add_special_tokens=False).ids for text in rendered)
            shared = len(list(takewhile(bool, map(int.__eq__, reversed(first), reversed(second)))))
            self._endings[count] = first[len(first) - shared :] if shared < min(len(first), len(second)) else []
        return self._endings[count]
