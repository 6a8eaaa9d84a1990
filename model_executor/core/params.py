"""The options of one request: as the user gives them, and with every default filled in."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from model_executor.core.errors import RequestError
from model_executor.core.values import (
    BadValue,
    KnownKeywords,
    as_float,
    boolean,
    brief,
    check_fields,
    is_whole,
    number,
    one_of,
    option,
    whole,
)

if TYPE_CHECKING:
    from torch import Tensor

LogitsProcessor = Callable[[list[int], "Tensor"], "Tensor"]  # the new ids so far, logits [vocab] -> logits

POOLING_TASKS = ("embed", "token_embed", "classify", "score", "token_classify")
PER_TOKEN_TASKS = ("token_embed", "token_classify")
POOLING_METHODS = ("last", "mean", "cls")
ANSWER_FORMS = ("json_schema", "guided_choice", "guided_regex", "guided_grammar")  # A request has one at most.
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")  # of reasoning
MAX_SAMPLES = 2**16  # of one prompt
MAX_GRAMMAR_CHARACTERS = 2**16
_MAX_BIAS = 1e30  # logits are float32, and a bias that made one infinite would make the softmax NaN


def _items(value: Any, wanted: str) -> tuple[Any, ...]:
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        raise BadValue(wanted)
    try:
        return tuple(value.tolist() if hasattr(value, "tolist") else value)
    except (TypeError, RuntimeError):  # an array of no dimensions, or a tensor without values
        raise BadValue(wanted) from None


def _top_k(value: Any) -> int:
    if not is_whole(value) or value < -1:
        raise BadValue("a whole number, 1 or more; or 0 or -1 for no limit.")
    return max(int(value), 0)


def _stop(value: Any) -> tuple[str, ...]:
    wanted = "a string or a list of strings, none of them empty."
    strings = (value,) if isinstance(value, str) else _items(value, wanted)
    if not all(isinstance(string, str) and string for string in strings):
        raise BadValue(wanted)
    return strings


def _token_ids(value: Any) -> tuple[int, ...]:
    wanted = "a list of token ids, each a whole number, 0 or more."
    ids = (value,) if is_whole(value) else _items(value, wanted)
    if not all(is_whole(token) and token >= 0 for token in ids):
        raise BadValue(wanted)
    return tuple(map(int, ids))


def _bad_words(value: Any) -> tuple[tuple[int, ...], ...]:
    wanted = "a list of words, each a list of one or more token ids."
    try:
        words = tuple(_token_ids(_items(word, wanted)) for word in _items(value, wanted))
    except BadValue:
        raise BadValue(wanted) from None
    if not all(words):
        raise BadValue(wanted)
    return words


def _is_bias(value: float) -> bool:
    return abs(value) <= _MAX_BIAS or value == -math.inf


def _sequence_bias(value: Any) -> tuple[tuple[tuple[int, ...], float], ...]:
    wanted = f"a list of [token ids, bias] pairs, with each bias within ±{_MAX_BIAS:g}, or -inf."
    try:
        pairs = [_items(pair, wanted) for pair in (value.items() if isinstance(value, Mapping) else value)]
        biases = {_token_ids(tokens): as_float(bias) for tokens, bias in pairs}
    except (TypeError, ValueError):
        raise BadValue(wanted) from None
    if not all(biases) or not all(map(_is_bias, biases.values())):
        raise BadValue(wanted)
    return tuple(biases.items())


def _key_names(value: Any) -> tuple[str, ...]:
    wanted = "a list of the keys' names."
    names = (value,) if isinstance(value, str) else _items(value, wanted)
    if not all(isinstance(name, str) for name in names):
        raise BadValue(wanted)
    return names


def _logit_bias(value: Any) -> dict[int, float]:
    if not isinstance(value, Mapping):
        raise BadValue("a mapping from token ids to numbers.")
    biases: dict[int, float] = {}
    for key, given in value.items():
        # JSON has only string keys.
        token = int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 20 else key
        bias = as_float(given)
        if not is_whole(token) or token < 0 or token in biases:
            raise BadValue(f"keyed by distinct token ids, 0 or more; {brief(key)} is not one.")
        if not _is_bias(bias):
            raise BadValue(f"numbers within ±{_MAX_BIAS:g}, or -inf to ban a token; token {token} has {brief(given)}.")
        biases[int(token)] = bias
    return biases


def _json_schema(value: Any) -> dict[str, Any]:
    try:
        # The round trip also copies the schema, so that the caller's later edits cannot reach a request.
        schema = json.loads(value if isinstance(value, str) else json.dumps(value, allow_nan=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise BadValue(f"a JSON object, as a dict or a string ({error}).") from None
    if not isinstance(schema, dict):
        raise BadValue("a JSON object, as a dict or a string.")
    return schema


def _grammar_text(value: Any) -> str:
    if not isinstance(value, str) or not 0 < len(value) <= MAX_GRAMMAR_CHARACTERS:
        raise BadValue(f"a string of 1 to {MAX_GRAMMAR_CHARACTERS} characters.")
    return value


def _choices(value: Any) -> tuple[str, ...]:
    choices = _stop(_items(value, "a list of strings, none of them empty."))
    if not 0 < sum(map(len, choices)) <= MAX_GRAMMAR_CHARACTERS:
        raise BadValue(f"one or more strings, of up to {MAX_GRAMMAR_CHARACTERS} characters in all.")
    return choices


def _adapter(value: Any) -> str:
    if not isinstance(value, str) or not value:
        raise BadValue("the name of one of the runner's adapters.")
    return value


def _processor(value: Any) -> LogitsProcessor:
    if not callable(value):
        raise BadValue("a callable that takes the new ids so far and the logits, and returns logits.")
    return value


@dataclass(frozen=True, kw_only=True)
class SamplingParams(KnownKeywords):
    """How to generate. None means "not given": the runner's `sampling` decides, then the checkpoint."""

    adapter: str | None = option(_adapter)
    n: int | None = option(whole(1, MAX_SAMPLES))
    temperature: float | None = option(number(0))  # 0 is greedy
    top_k: int | None = option(_top_k)
    top_p: float | None = option(number(0, 1, above=True))
    min_p: float | None = option(number(0, 1))
    typical_p: float | None = option(number(0, 1, above=True))
    repetition_penalty: float | None = option(number(0, above=True))
    frequency_penalty: float | None = option(number(-2, 2))
    presence_penalty: float | None = option(number(-2, 2))
    no_repeat_ngram_size: int | None = option(whole(0))
    min_length: int | None = option(whole(0))
    min_new_tokens: int | None = option(whole(0))
    max_new_tokens: int | None = option(whole(1))
    stop: str | Sequence[str] | None = option(_stop)
    stop_token_ids: Sequence[int] | None = option(_token_ids)
    ignore_eos: bool | None = option(boolean)
    include_stop_str_in_output: bool | None = option(boolean)
    skip_special_tokens: bool | None = option(boolean)
    seed: int | None = option(whole())
    logit_bias: Mapping[int, float] | None = option(_logit_bias)
    sequence_bias: Sequence[tuple[Sequence[int], float]] | None = option(_sequence_bias)
    bad_words: str | Sequence[str] | None = option(_stop)
    bad_words_ids: Sequence[Sequence[int]] | None = option(_bad_words)
    suppress_tokens: Sequence[int] | None = option(_token_ids)
    begin_suppress_tokens: Sequence[int] | None = option(_token_ids)
    forced_eos_token_id: int | Sequence[int] | None = option(_token_ids)
    num_beams: int | None = option(whole(1))  # Only 1 runs. It is here to override a checkpoint's.
    ignore_generation_keys: Sequence[str] | None = option(_key_names)
    logprobs: int | None = option(whole(0))
    prompt_logprobs: int | None = option(whole(0))
    return_hidden_states: bool | None = option(boolean)
    return_routing: bool | None = option(boolean)
    json_schema: dict[str, Any] | str | None = option(_json_schema)
    guided_choice: Sequence[str] | None = option(_choices)
    guided_regex: str | None = option(_grammar_text)
    guided_grammar: str | None = option(_grammar_text)
    logits_processor: LogitsProcessor | None = option(_processor)

    def __post_init__(self) -> None:
        check_fields(self, RequestError)
        _check_lengths(self.min_new_tokens, self.max_new_tokens)
        if len(forms := [name for name in ANSWER_FORMS if getattr(self, name) is not None]) > 1:
            raise RequestError(f"Give only one of {' and '.join(forms)}.")

    def given(self) -> dict[str, Any]:
        """The fields that are not None."""
        return {name: value for name, value in vars(self).items() if value is not None}


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """`SamplingParams` after `resolve_sampling`: the one home of the defaults."""

    adapter: str | None = None
    n: int = 1
    temperature: float = 1.0
    top_k: int = 0  # no limit
    top_p: float = 1.0
    min_p: float = 0.0
    typical_p: float = 1.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    no_repeat_ngram_size: int = 0
    min_length: int = 0
    min_new_tokens: int = 0
    max_new_tokens: int | None = None
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    seed: int | None = None
    logit_bias: dict[int, float] = field(default_factory=dict)
    sequence_bias: tuple[tuple[tuple[int, ...], float], ...] = ()
    bad_words: tuple[str, ...] = ()  # Admission adds their tokens to `bad_words_ids`.
    bad_words_ids: tuple[tuple[int, ...], ...] = ()
    suppress_tokens: tuple[int, ...] = ()
    begin_suppress_tokens: tuple[int, ...] = ()
    forced_eos_token_id: tuple[int, ...] = ()
    num_beams: int = 1
    ignore_generation_keys: tuple[str, ...] = ()
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    return_hidden_states: bool = False
    return_routing: bool = False
    json_schema: dict[str, Any] | None = None
    guided_choice: tuple[str, ...] | None = None
    guided_regex: str | None = None
    guided_grammar: str | None = None
    logits_processor: LogitsProcessor | None = None

    @cached_property
    def holds_answer(self) -> bool:
        return any(getattr(self, name) is not None for name in ANSWER_FORMS)

    @cached_property
    def penalises(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.frequency_penalty or self.presence_penalty)

    @cached_property
    def seeks_typical(self) -> bool:
        return self.temperature > 0 and self.typical_p < 1


def _check_lengths(least: int | None, most: int | None) -> None:
    if least is not None and most is not None and least > most:
        raise RequestError(f"min_new_tokens is {least}, but must be at most max_new_tokens, which is {most}.")


def resolve_sampling(params: SamplingParams, defaults: Mapping[str, Any]) -> Sampling:
    """What `params` leaves open comes from `defaults`, or else from `Sampling` itself."""
    given = params.given()
    if given.keys() & ANSWER_FORMS:  # It replaces a default of another kind too.
        defaults = {name: value for name, value in defaults.items() if name not in ANSWER_FORMS}
    values = {**defaults, **given}
    # As in transformers, the most tokens win over a default for the fewest.
    _check_lengths(given.get("min_new_tokens"), values.get("max_new_tokens"))
    if "min_new_tokens" in values and "min_length" not in given:  # It wins, as in transformers.
        values.pop("min_length", None)
    return Sampling(**values)


def _token_count(value: Any) -> int:
    if not is_whole(value) or (value < 1 and value != -1):
        raise BadValue("a whole number, 1 or more; or -1 for the model's limit.")
    return int(value)


@dataclass(frozen=True)
class PoolingParams(KnownKeywords):
    """How to pool. None means "not given": the checkpoint's sentence-transformers files decide."""

    task: str | None = option(one_of(*POOLING_TASKS))
    pooling: str | None = option(one_of(*POOLING_METHODS))
    normalize: bool | None = option(boolean)
    dimensions: int | None = option(whole(1))
    truncate: bool | None = option(boolean)  # whether a long text is cut or refused; None leaves it to the setting
    truncate_prompt_tokens: int | None = option(_token_count)  # cut to so many tokens; -1 is the model's limit
    adapter: str | None = option(_adapter)

    def __post_init__(self) -> None:
        check_fields(self, RequestError)
        if self.truncate is False and self.truncate_prompt_tokens is not None:
            raise RequestError("truncate is false, but truncate_prompt_tokens asks for a cut. Leave one of them out.")


@dataclass(frozen=True)
class Pooling:
    """`PoolingParams` with the checkpoint's defaults filled in."""

    task: str
    method: str
    normalize: bool
    dimensions: int | None = None
    normalize_first: bool = False  # before `dimensions` shortens the vector
    cut_to: int | None = None  # tokens; None refuses a prompt that is too long
    adapter: str | None = None

    @property
    def classifies(self) -> bool:
        return self.task in ("classify", "score", "token_classify")

    @property
    def per_token(self) -> bool:
        return self.task in PER_TOKEN_TASKS
