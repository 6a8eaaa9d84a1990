"""How well documents answer a query: /score, /v1/rerank, and Cohere's /v2/rerank."""

import secrets
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Annotated, Any, ClassVar

from pydantic import Field

from model_executor.core.results import Piece
from model_executor.core.strict_json import Json
from model_executor.core.values import BadValue
from model_executor.server.calls import MAX_SEQUENCES, Body, ServedModel
from model_executor.server.fields import checked, only, whole_number
from model_executor.server.pooling import PoolingBody, PoolingCall, placed
from model_executor.server.protocol import ApiError, field_error

MAX_PASSAGES = 10_000  # in one call, as at Cohere


def _texts(given: Any) -> list[str]:
    entries = given if isinstance(given, list) else [given]
    texts: list[Any] = [each.get("text") if isinstance(each, dict) else each for each in entries]
    if not 0 < len(texts) <= MAX_SEQUENCES or not all(isinstance(text, str) for text in texts):
        raise BadValue(f'a text or a list of 1 to {MAX_SEQUENCES}, each a string or {{"text": ...}}.')
    return texts


Texts = Annotated[list[str], checked(_texts, str | list[str | Json])]


class ScoringBody(PoolingBody):
    use_activation: bool | None = Field(None, description="Of a cross-encoder: a sigmoid's output, or else the logit.")


class ScoringCall(PoolingCall):
    """By a cross-encoder's score, or by the cosine of an embedder's vectors."""

    def __init__(self, model: ServedModel, body: ScoringBody, caller: bytes) -> None:
        super().__init__(model, body, caller)
        self.is_cross_encoder = "score" in self.client.tasks
        if "classify" in self.client.tasks and not self.is_cross_encoder:
            raise ApiError(
                400,
                f"{model.name!r} cannot score: it is a classifier with several labels, and none of them is known to "
                "mean relevance. Serve a cross-encoder with one label, or an embedder.",
                param="model",
            )
        if body.use_activation is False and not self.is_cross_encoder:
            raise field_error("use_activation", "cannot be false for an embedder, whose scores are cosines.")
        self._pairs: list[tuple[int | None, int]] = []  # the feeds of each query, if it has its own, and document

    def compare(self, body: ScoringBody, place: str, query: str, documents: Mapping[str, str]) -> None:
        """Admit a query with its documents. Each text comes with its place in the body."""
        self.check_sizes([query + max(documents.values(), key=len)])
        first = len(self.feeds)
        if self.is_cross_encoder:
            self.admit(documents, body.params("score", normalize=body.use_activation), query)
        else:
            self.admit({**documents, place: query}, body.params("embed", normalize=True))
        end = first + len(documents)
        self._pairs += [(None if self.is_cross_encoder else end, index) for index in range(first, end)]

    def scores(self) -> list[float]:
        rows = [feed.pooled().numpy() for feed in self.feeds]
        return [float(rows[index][0] if query is None else rows[query] @ rows[index]) for query, index in self._pairs]


class ScoreBody(ScoringBody):
    queries: Texts = Field([], description="One for all documents, or one for each.")
    documents: Texts = Field([])
    text_1: Texts = Field([], description="Another name for queries.")
    text_2: Texts = Field([], description="Another name for documents.")

    def under_either(self, name: str, other: str) -> tuple[str, list[str]]:
        given = self.model_fields_set & {name, other}
        if len(given) != 1:
            raise field_error(name, f"is given twice, also as {other}." if given else "is missing.")
        used = given.pop()
        return used, getattr(self, used)


class ScoreCall(ScoringCall):
    """The score of each pair of a query and a document, in their order."""

    body_type = ScoreBody

    def __init__(self, model: ServedModel, body: ScoreBody, caller: bytes) -> None:
        super().__init__(model, body, caller)
        first, queries = body.under_either("queries", "text_1")
        second, documents = body.under_either("documents", "text_2")
        if len(queries) == 1:
            self.compare(body, first, queries[0], placed(second, documents))
        elif len(queries) == len(documents):
            for index, (query, document) in enumerate(zip(queries, documents, strict=True)):
                self.compare(body, f"{first}[{index}]", query, {f"{second}[{index}]": document})
        else:
            raise field_error(first, f"has {len(queries)} texts, but must have one, or as many as {second}.")

    def whole(self, pieces: Sequence[Piece]) -> Json:
        return self.listing("score", ({"object": "score", "score": score} for score in self.scores()))


class RerankBody(ScoringBody):
    query: str
    documents: Texts = Field(description='Each a string, or {"text": ...}.')
    top_n: Annotated[int, whole_number(0)] = Field(0, description="0 gives all of them.")
    return_documents: bool = True


class RerankCall(ScoringCall):
    """The documents, best first: by a cross-encoder's score, or by the cosine of an embedder's vectors."""

    body_type: ClassVar[type[Body]] = RerankBody

    def __init__(self, model: ServedModel, body: RerankBody, caller: bytes) -> None:
        super().__init__(model, body, caller)
        self._top = body.top_n or None
        self._texts = body.documents if body.return_documents else None
        self.admit_documents(body)

    def admit_documents(self, body: Any) -> None:
        self.compare(body, "query", body.query, placed("documents", body.documents))

    def whole(self, pieces: Sequence[Piece]) -> Json:
        scores = self.scores()
        best = sorted(range(len(scores)), key=lambda index: -scores[index])[: self._top]
        results = [self._entry(index, scores[index]) for index in best]
        return {"id": f"rerank-{secrets.token_hex(12)}", "results": results, **self.envelope()}

    def _entry(self, index: int, score: float) -> Json:
        entry: Json = {"index": index, "relevance_score": score}
        if self._texts is not None:
            entry["document"] = {"text": self._texts[index]}
        return entry


class CohereRerankBody(RerankBody):
    max_tokens_per_doc: Annotated[int, whole_number(1)] = Field(4096, description="What lies behind is not read.")
    return_documents: bool = False
    truncate: Annotated[bool, only(True)] = True


class CohereRerankCall(RerankCall):
    """As /v1/rerank, but a long document is read in passages that fit the model, and has the score of its best one."""

    body_type = CohereRerankBody

    def admit_documents(self, body: CohereRerankBody) -> None:
        self.check_sizes([body.query + max(body.documents, key=len)])
        beside = body.query if self.is_cross_encoder else None
        pooling = self.client.pooling(body.params("score" if self.is_cross_encoder else "embed"))
        passages = self.client.passages(body.documents, body.max_tokens_per_doc, pooling, beside)
        self._owners: list[int] = []
        places: dict[str, str] = {}
        for index, texts in enumerate(passages):
            self._owners += [index] * len(texts)
            if len(self._owners) > MAX_PASSAGES:
                raise field_error(
                    "documents", f"make over {MAX_PASSAGES} passages. Split them, or lower max_tokens_per_doc."
                )
            places |= {f"documents[{index}], passage {number}": text for number, text in enumerate(texts, 1)}
        self.compare(body, "query", body.query, places)

    def scores(self) -> list[float]:
        by_document = groupby(zip(self._owners, super().scores(), strict=True), key=lambda pair: pair[0])
        return [max(score for _, score in pairs) for _, pairs in by_document]
