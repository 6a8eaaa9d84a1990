"""/v1/embeddings and /v1/rerank."""

import base64
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any

import numpy as np
from pydantic import Field, SkipValidation

from model_executor.core.errors import PromptError
from model_executor.core.params import PoolingParams
from model_executor.core.results import Piece
from model_executor.core.strict_json import Json
from model_executor.core.values import BadValue
from model_executor.server.calls import MAX_SEQUENCES, Body, Call, Prompts, ServedModel
from model_executor.server.fields import checked, named, whole_number
from model_executor.server.load import TOKEN_BYTES
from model_executor.server.protocol import ApiError


class PoolingBody(Body):
    # `PoolingParams` checks them itself, as it does in Python.
    truncate: SkipValidation[bool | None] = Field(None, description="Whether a long text is cut, or refused.")
    truncate_prompt_tokens: SkipValidation[int | None] = Field(None, description="Cut to so many; -1 is the limit.")

    def params(self, task: str, **others: Any) -> PoolingParams:
        return PoolingParams(task, truncate=self.truncate, truncate_prompt_tokens=self.truncate_prompt_tokens, **others)


class PoolingCall(Call):
    def admit(self, prompts: Mapping[str, Any], params: PoolingParams, query: str | None = None) -> None:
        """Each prompt is given under its place in the body, which an error names."""
        options = [self.client.pooling(replace(params, adapter=self.adapter))] * len(prompts)
        try:
            self.feeds = self.client.poolings(list(prompts.values()), options, query=query, salt=self.salt)
        except PromptError as error:
            place = list(prompts)[error.index]
            raise ApiError(400, f"{place}: {error.problem}", param=place) from None
        self.reserve(TOKEN_BYTES * sum(feed.prompt_length for feed in self.feeds))

    def envelope(self) -> Json:
        tokens = sum(feed.prompt_length for feed in self.feeds)
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        cut = sum(feed.cut for feed in self.feeds)
        if cut:
            usage["truncated_inputs"] = cut
        return {"model": self.model_name, "usage": usage}


class EmbeddingBody(PoolingBody):
    input: Prompts
    dimensions: SkipValidation[int | None] = None
    encoding_format: Annotated[str, named("float", "base64")] = "float"


class EmbeddingCall(PoolingCall):
    """An embedding of each input."""

    body_type = EmbeddingBody

    def __init__(self, model: ServedModel, body: EmbeddingBody, caller: bytes) -> None:
        super().__init__(model, body, caller)
        self._format = body.encoding_format
        self.check_sizes(body.input)
        self.admit(_placed("input", body.input), body.params("embed", dimensions=body.dimensions))

    def whole(self, pieces: Sequence[Piece]) -> Json:
        return {"object": "list", "data": (self._entry(index) for index in range(len(self.feeds))), **self.envelope()}

    def _entry(self, index: int) -> Json:
        row = self.feeds[index].pooled().numpy().astype("<f4")
        vector = row.tolist() if self._format == "float" else base64.b64encode(row.tobytes()).decode()
        return {"object": "embedding", "index": index, "embedding": vector}


def _documents(given: Any) -> list[Any]:
    entries = given if isinstance(given, list) else []
    texts = [each.get("text") if isinstance(each, dict) else each for each in entries]
    if not 0 < len(texts) <= MAX_SEQUENCES or not all(isinstance(text, str) for text in texts):
        raise BadValue(f'a list of 1 to {MAX_SEQUENCES} texts, each a string or {{"text": ...}}.')
    return texts


class RerankBody(PoolingBody):
    query: str
    documents: Annotated[list[str], checked(_documents, list[str | Json])] = Field(
        description='Each a string, or {"text": ...}.'
    )
    top_n: Annotated[int | None, whole_number(1)] = None
    return_documents: bool = True


class RerankCall(PoolingCall):
    """The documents, best first: by a cross-encoder's score, or by the cosine of an embedder's vectors."""

    body_type = RerankBody

    def __init__(self, model: ServedModel, body: RerankBody, caller: bytes) -> None:
        super().__init__(model, body, caller)
        self._is_cross_encoder = "score" in self.client.tasks
        if "classify" in self.client.tasks and not self._is_cross_encoder:
            raise ApiError(
                400,
                f"/v1/rerank cannot use {model.name!r}: it is a classifier with several labels, and none of them is "
                "known to mean relevance. Serve a cross-encoder with one label, or an embedder.",
                param="model",
            )
        self._top = body.top_n
        self._texts = body.documents if body.return_documents else None
        self.check_sizes([body.query + max(body.documents, key=len)])
        documents = _placed("documents", body.documents)
        if self._is_cross_encoder:
            self.admit(documents, body.params("score"), body.query)
        else:
            self.admit(documents | {"query": body.query}, body.params("embed", normalize=True))

    def whole(self, pieces: Sequence[Piece]) -> Json:
        rows = np.stack([feed.pooled().numpy() for feed in self.feeds])
        scores = (rows[:, 0] if self._is_cross_encoder else rows[:-1] @ rows[-1]).tolist()
        best = sorted(range(len(scores)), key=lambda index: -scores[index])[: self._top]
        results = [self._entry(index, scores[index]) for index in best]
        return {"id": f"rerank-{secrets.token_hex(12)}", "results": results, **self.envelope()}

    def _entry(self, index: int, score: float) -> Json:
        entry: Json = {"index": index, "relevance_score": score}
        if self._texts is not None:
            entry["document"] = {"text": self._texts[index]}
        return entry


def _placed(name: str, prompts: Sequence[Any]) -> dict[str, Any]:
    return {f"{name}[{index}]": prompt for index, prompt in enumerate(prompts)}
