"""Tokenises texts and pairs for pooling, and cuts long ones where transformers' tokenizers cut them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby
from typing import Any

from tokenizers import normalizers

from model_executor.core.errors import RequestError
from model_executor.core.model_config import PoolingConfig

_CHARACTERS_AT_ONCE = 2**20  # While it is tokenised, a text takes hundreds of bytes a character.
_STAND_INS = (2**32 - 1, 2**32 - 2)  # token ids that mark the places of the first and the second text


@dataclass(frozen=True)
class Tokenized:
    """A text or a pair, before it gets its special tokens."""

    texts: tuple[list[int], ...]  # each with no more tokens than can be used
    lengths: tuple[int, ...]  # of the whole texts


class Cutter:
    def __init__(self, tokenizer: Any, config: PoolingConfig, limit: int) -> None:
        """No text is ever cut to more than `limit` tokens."""
        self._prefix = config.prompt
        self._limit = limit
        self._keeps_end = (config.truncation_side or tokenizer.truncation_side) == "left"
        self._backend = _own_backend(tokenizer, config.lower_case)
        self._layouts = {count: _layout(self._backend, count) for count in (1, 2)}

    def tokenize(self, texts: Mapping[int, str], query: str | None) -> Iterator[tuple[int, Tokenized]]:
        """With a query, each text is the second of a pair. Texts share calls to all cores."""
        before = Tokenized((), ()) if query is None else self._tokenize([self._prefix + query])[0]
        prefix = self._prefix if query is None else ""
        for index, text in self._in_groups(texts, prefix):
            yield index, Tokenized(before.texts + text.texts, before.lengths + text.lengths)

    def length(self, tokenized: Tokenized) -> int:
        """Uncut, with the special tokens."""
        return sum(tokenized.lengths) + self._special_count(len(tokenized.texts))

    def assemble(self, tokenized: Tokenized, limit: int) -> tuple[list[int], list[int]]:
        """At most `limit` token ids, with all the special tokens, and the segment of each."""
        shares = _longest_first(tokenized.lengths, room_for_text(limit, self._special_count(len(tokenized.texts))))
        kept = dict(zip(_STAND_INS, map(self._keep, tokenized.texts, shares), strict=False))
        ids: list[int] = []
        segments: list[int] = []
        for token, segment in self._layouts[len(kept)]:
            part = kept.get(token, (token,))
            ids += part
            segments += [segment] * len(part)
        return ids, segments

    def cut_ids(self, ids: list[int], limit: int) -> list[int]:
        """As their text would be cut: the special tokens that the tokenizer puts at either end stay."""
        layout = [token for token, _ in self._layouts[1]]
        place = layout.index(_STAND_INS[0])
        head, tail = layout[:place], layout[place + 1 :]
        start = len(head) if ids[: len(head)] == head else 0
        end = len(ids) - len(tail) if ids[len(ids) - len(tail) :] == tail else len(ids)
        room = room_for_text(limit, start + len(ids) - end)
        return ids[:start] + self._keep(ids[start:end], room) + ids[end:]

    def room_beside(self, query: str | None, limit: int) -> int:
        """The tokens that are left for a text. A query that is cut leaves it half."""

        def taken_by(first: str | None) -> int:
            return self.length(dict(self.tokenize({0: ""}, first))[0])

        room = room_for_text(limit, taken_by(None if query is None else ""))
        return max(limit - taken_by(query), (room + 1) // 2)

    def passages(self, texts: Sequence[str], most: int, size: int) -> Iterator[list[str]]:
        """Each text's first `most` tokens, `size` at a time. Texts are tokenised as they are asked for."""
        for indices in _groups(dict(enumerate(texts))):
            group = [texts[index] for index in indices]
            for text, encoding in zip(group, self._backend.encode_batch(group, add_special_tokens=False), strict=True):
                count, span = min(len(encoding), most), encoding.token_to_chars
                ends = ((first, min(first + size, count) - 1) for first in range(0, count, size))
                yield [text[span(first)[0] : span(last)[1]] for first, last in ends] or [""]

    def _in_groups(self, texts: Mapping[int, str], prefix: str = "") -> Iterator[tuple[int, Tokenized]]:
        for group in _groups(texts):
            yield from zip(group, self._tokenize([prefix + texts[index] for index in group]), strict=True)

    def _tokenize(self, texts: list[str]) -> list[Tokenized]:
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        return [Tokenized((self._keep(each.ids, self._limit),), (len(each),)) for each in encodings]

    def _special_count(self, texts: int) -> int:
        return len(self._layouts[texts]) - texts

    def _keep(self, ids: list[int], count: int) -> list[int]:
        if len(ids) <= count:
            return ids
        return ids[len(ids) - count :] if self._keeps_end else ids[:count]


def _groups(texts: Mapping[int, str]) -> Iterator[list[int]]:
    """The indices of the texts that are tokenised in one call."""
    ends = dict(zip(texts, accumulate(map(len, texts.values())), strict=True))
    return (list(members) for _, members in groupby(texts, lambda index: ends[index] // _CHARACTERS_AT_ONCE))


def _own_backend(tokenizer: Any, lower_case: bool) -> Any:
    """A copy, since truncation and padding are a tokenizer's state, which any thread's call may change."""
    shared = tokenizer.backend_tokenizer
    backend = type(shared).from_str(shared.to_str())
    backend.no_padding()
    backend.no_truncation()
    backend.encode_special_tokens = tokenizer.split_special_tokens
    if lower_case:  # Unlike str.lower, a normalizer leaves a typed [SEP] a special token.
        steps = [normalizers.Lowercase(), backend.normalizer]
        backend.normalizer = normalizers.Sequence([step for step in steps if step is not None])
    return backend


def _layout(backend: Any, count: int) -> list[tuple[int, int]]:
    """The token ids and segments that the tokenizer makes of `count` texts, with a stand-in for each text.

    Its own cut of a pair joins every piece that is cut from one text with every piece of the other, which is slow.
    """
    texts = [backend.encode("", add_special_tokens=False) for _ in range(count)]
    for segment, text in enumerate(texts):
        text.pad(1, pad_id=_STAND_INS[segment], pad_type_id=segment)
    whole = backend.post_process(*texts)
    return list(zip(whole.ids, whole.type_ids, strict=True))


def room_for_text(limit: int, special_count: int) -> int:
    if limit <= special_count:
        raise RequestError(f"{limit} tokens leave no room for text beside the {special_count} special ones.")
    return limit - special_count


def _longest_first(lengths: Sequence[int], room: int) -> Sequence[int]:
    """The most tokens that each text keeps. The shorter of two may take half, and the longer takes the rest."""
    if len(lengths) == 1:
        return (room,)
    shorter = min(*lengths, room // 2)
    return (shorter, room - shorter) if lengths[0] <= lengths[1] else (room - shorter, shorter)
