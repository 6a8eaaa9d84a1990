"""Makes requests. All that can be wrong with one is found here, before it can disturb another."""

from __future__ import annotations

import secrets
from collections import defaultdict
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from hashlib import sha256
from typing import Any

import numpy as np
import torch

from model_executor.config.settings import Settings
from model_executor.core.cache_spec import PAGE_SIZE
from model_executor.core.errors import CheckpointError, RequestError, TooLongError
from model_executor.core.generation_config import generation_defaults, unimplemented_keys
from model_executor.core.params import LogitsProcessor, Sampling, SamplingParams, resolve_sampling
from model_executor.core.prompt import ModelInputs, Span
from model_executor.core.request import Request, RowReader
from model_executor.core.token_rules import Ngrams, TokenRules
from model_executor.core.values import brief
from model_executor.models import Model
from model_executor.requests.grammar import Grammars
from model_executor.requests.reader import ReplyReader
from model_executor.requests.text import Tokenizer, spelling_of
from model_executor.worker.readers import HiddenStates, PromptLogprobs, Routing, shared_rows

_HASHED_AT_ONCE = 2 << 20  # bytes


class Admission:
    def __init__(
        self,
        model: Model,
        tokenizer: Tokenizer | None,
        settings: Settings,
        generation_config: Mapping[str, Any],
        limits: Mapping[str, int],
    ) -> None:
        """`limits` are the bounds on a request's length, by the name of the setting behind each."""
        self._model, self._tokenizer, self._settings = model, tokenizer, settings
        self._limit_name, self.max_length = min(limits.items(), key=lambda limit: limit[1])
        self._defaults = generation_defaults(generation_config) | settings.sampling.given()
        self._generation_config = generation_config
        self._unimplemented = {greedy: unimplemented_keys(generation_config, greedy=greedy) for greedy in (False, True)}
        self._last_rules: tuple[Sampling, TokenRules] | None = None
        self._every_token = np.ones(model.config.vocab_size, dtype=bool)
        self._eos = _end_tokens(generation_config, model, tokenizer)
        self.grammars = Grammars(tokenizer, model.config.vocab_size, self._eos)
        self.spelling = spelling_of(tokenizer)

    def sampling(self, params: object) -> Sampling:
        require_task(self._model, "generate")
        if not isinstance(params, SamplingParams | None):
            raise RequestError(f"params must be SamplingParams, not {type(params).__name__}.")
        params = params or SamplingParams()
        sampling, vocab = resolve_sampling(params, self._defaults), self._model.config.vocab_size
        self._require_implemented(sampling)
        # A checkpoint's own bans may lie outside its vocabulary, where transformers passes over them too.
        for name, token in _highest_tokens(self._settings.sampling.given() | params.given()).items():
            if token >= vocab:
                raise RequestError(f"{name} holds the token id {token}, but the vocabulary has {vocab} tokens.")
        for name, count in (("logprobs", sampling.logprobs), ("prompt_logprobs", sampling.prompt_logprobs)):
            if (count or 0) > vocab:
                raise RequestError(f"{name} is {count}, but the vocabulary has only {vocab} tokens.")
        if sampling.return_routing and not any(hasattr(each, "routed_experts") for each in self._model.modules()):
            raise RequestError("return_routing needs a model with experts, and this one has none that the engine runs.")
        if sampling.stop and self._tokenizer is None:
            raise RequestError("stop strings need a tokenizer, and the model's folder has none. Use stop_token_ids.")
        if sampling.bad_words:
            sampling = replace(sampling, bad_words_ids=sampling.bad_words_ids + self._tokens_of(sampling.bad_words))
        if sampling.holds_answer:  # The grammar ends the answer, and an earlier stop would cut its value.
            end_tokens = tuple(self._eos.intersection(sampling.stop_token_ids))
            return replace(sampling, stop=(), stop_token_ids=end_tokens)
        return sampling

    def _tokens_of(self, words: tuple[str, ...]) -> tuple[tuple[int, ...], ...]:
        """Of each word as it is, at the start of a text, and after a space."""
        if self._tokenizer is None:
            raise RequestError("bad_words needs a tokenizer, and the model's folder has none. Use bad_words_ids.")
        try:
            spellings = [each for word in words for each in (word, word.lstrip(), f" {word.lstrip()}") if each.strip()]
            encoded = (self._tokenizer.encode(each, add_special_tokens=False) for each in {*words, *spellings})
            return tuple(sorted({tuple(ids) for ids in encoded if ids}))
        except (TypeError, UnicodeError):
            raise RequestError("bad_words is not valid Unicode.") from None

    def generation(
        self,
        inputs: ModelInputs,
        sampling: Sampling,
        salt: bytes = b"",
        reply: ReplyReader | None = None,
        *,
        follows: bool = False,
    ) -> Request:
        """An output that reaches the length limit ends there, with the reason "length".

        A sample that `follows` another of its prompt leaves the prompt's outputs to that one: see `Samples`.
        """
        request = self.request(inputs, reserve=1)
        request.sampling = sampling
        request.salt = salt
        request.max_length = min(request.prompt_length + (sampling.max_new_tokens or self.max_length), self.max_length)
        request.rules = self._rules(sampling)
        request.min_new_tokens = max(sampling.min_new_tokens, sampling.min_length - request.prompt_length)
        if sampling.no_repeat_ngram_size:
            request.ngrams = Ngrams(sampling.no_repeat_ngram_size, request.given_positions)
        may_ban = len(request.rules.constant.tokens) or request.has_step_rules
        if may_ban and request.bans_all(self._every_token):
            raise RequestError("Every token is banned: by logit_bias, or as an end token before min_new_tokens.")
        seeded = None if sampling.seed is None else sha256(hex(sampling.seed).encode()).digest()[:8]
        request.key = int.from_bytes(seeded or secrets.token_bytes(8))
        request.processors = tuple(self._processors(request, sampling, reply))
        readers: list[RowReader] = []
        first_row = shared_rows(request.prompt_length) if follows else 0
        if sampling.prompt_logprobs is not None and not follows:
            readers.append(PromptLogprobs(inputs.token_ids, sampling.prompt_logprobs))
        if sampling.return_hidden_states:
            readers.append(HiddenStates(first_row, request.max_length))
        if sampling.return_routing:
            readers.append(Routing(first_row, request.max_length))
        request.readers = tuple(readers)
        return request

    def _processors(self, request: Request, sampling: Sampling, reply: ReplyReader | None) -> Iterator[LogitsProcessor]:
        if sampling.logits_processor is not None:
            yield sampling.logits_processor
        if reply is None and sampling.holds_answer:
            yield self.grammars.of_answer(sampling, request)
        if reply is not None and reply.form.grammars:
            yield self.grammars.of_reply(reply, request)

    def _require_implemented(self, sampling: Sampling) -> None:
        if sampling.num_beams > 1:
            raise RequestError(
                f"num_beams is {sampling.num_beams}, but beam search is not implemented. "
                "If the checkpoint asks for it, set sampling: {num_beams: 1} to generate without."
            )
        for key in self._unimplemented[sampling.temperature == 0]:
            if key not in sampling.ignore_generation_keys:
                raise RequestError(
                    f"The checkpoint's generation config sets {key} to {brief(self._generation_config[key])}, which "
                    f"is not implemented. Set sampling: {{ignore_generation_keys: [{key}]}} to generate without it."
                )

    def _rules(self, sampling: Sampling) -> TokenRules:
        """A call's requests mostly share their options, which may be large."""
        last = self._last_rules
        if last is None or last[0] is not sampling:
            last = self._last_rules = sampling, TokenRules(sampling, self._model.config.vocab_size, self._eos)
        return last[1]

    def request(self, inputs: ModelInputs, reserve: int = 0) -> Request:
        """A request that only computes its prompt, which must leave `reserve` positions free."""
        length = len(inputs.token_ids)
        if length + reserve > self.max_length:
            raise TooLongError(
                f"The prompt is too long: it has {length} tokens{' and needs room for one more' if reserve else ''}, "
                f"but {self._limit_name} is {self.max_length}. Shorten it, or raise that setting."
            )
        inputs = replace(inputs, positions=self._model.prompt_positions(inputs))
        stretch = self._model.config.rope_stretch(length)
        return Request(
            **vars(inputs),
            prompt_length=length,
            max_length=length,
            position_shift=0 if inputs.positions is None else int(inputs.positions.max()) + 1 - length,
            page_salts=_page_salts(inputs, stretch) if self._settings.prefix_caching else {},
        )


def require_task(model: Model, task: str) -> None:
    if task not in model.tasks:
        needs = {
            "generate": "a checkpoint with an output head, and runner: auto or generate",
            "classify": "a *ForSequenceClassification checkpoint",
            "token_classify": "a *ForTokenClassification checkpoint",
            "score": "a *ForSequenceClassification checkpoint with one label",
        }
        raise RequestError(
            f"The task {task!r} is not supported: this runner can do {', '.join(model.tasks)}. "
            f"It needs {needs.get(task, 'runner: auto or pooling')}."
        )


def _highest_tokens(options: Mapping[str, Any]) -> dict[str, int]:
    """The highest token id in each of these sampling options that holds any."""
    flat = ("stop_token_ids", "logit_bias", "suppress_tokens", "begin_suppress_tokens", "forced_eos_token_id")
    lists = {name: options[name] for name in flat if name in options}
    lists["bad_words_ids"] = [max(word) for word in options.get("bad_words_ids", ())]
    lists["sequence_bias"] = [max(tokens) for tokens, _ in options.get("sequence_bias", ())]
    return {name: max(tokens) for name, tokens in lists.items() if tokens}


def _end_tokens(generation_config: Mapping[str, Any], model: Model, tokenizer: Tokenizer | None) -> frozenset[int]:
    """All that the generation config, config.json and the tokenizer name. Published models miss one in each."""
    config, tokens = model.config, []
    for given in (
        generation_config.get("eos_token_id"),
        config.raw.get("eos_token_id"),
        config.get("eos_token_id"),
        getattr(tokenizer, "eos_token_id", None),
    ):
        named = [] if given is None else given if isinstance(given, list) else [given]
        if not all(type(token) is int for token in named):
            raise CheckpointError(
                f"The checkpoint's eos_token_id is {given!r}, but must be a token id or a list of them."
            )
        tokens += named
    return frozenset(token for token in tokens if 0 <= token < config.vocab_size)


def _page_salts(inputs: ModelInputs, rope_stretch: int) -> dict[int, bytes]:
    """A page's key covers all pages before it, so a span is mixed only into the page where it starts."""
    salts: defaultdict[int, bytes] = defaultdict(bytes)
    if rope_stretch:
        salts[0] += sha256(f"stretch {rope_stretch}".encode()).digest()
    for span in inputs.spans:
        salts[span.start // PAGE_SIZE] += _digest(span)
    if inputs.token_types is not None:
        for page in np.unique(np.flatnonzero(inputs.token_types) // PAGE_SIZE).tolist():
            types = inputs.token_types[page * PAGE_SIZE : (page + 1) * PAGE_SIZE]
            salts[page] += types.astype(np.uint8).tobytes().ljust(PAGE_SIZE, b"\0")
    return dict(salts)


def _digest(span: Span) -> bytes:
    digest = sha256(f"{span.start}:{span.end}".encode())
    for name, tensor in span.media.items() if span.media else [("rows", span.rows)]:
        assert tensor is not None
        digest.update(f"{name}{tensor.dtype}{tensor.shape}".encode())
        pieces = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).split(_HASHED_AT_ONCE)
        # An image's pixels would take one core several milliseconds, all of them before the first token.
        with ThreadPoolExecutor(8) as pool:
            hashes = (pool.map if len(pieces) > 1 else map)(lambda piece: sha256(piece.numpy().data).digest(), pieces)
            digest.update(b"".join(hashes))
    return digest.digest()
