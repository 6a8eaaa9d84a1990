"""/v1/embeddings, /pooling and /classify."""

import base64
import secrets
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, SkipValidation

from model_executor.core.errors import PromptError
from model_executor.core.params import PoolingParams
from model_executor.core.results import Piece
from model_executor.core.strict_json import Json
from model_executor.server.calls import Body, Call, PromptsOrEmpty, ServedModel
from model_executor.server.fields import named, only
from model_executor.server.load import TOKEN_BYTES
from model_executor.server.protocol import ApiError


class PoolingBody(Body):
    # `PoolingParams` checks them itself, as it does in Python.
    truncate: SkipValidation[bool | None] = Field(None, description="Whether a long text is cut, or refused.")
    truncate_prompt_tokens: SkipValidation[int | None] = Field(None, description="Cut to so many; -1 is the limit.")
    add_special_tokens: Annotated[bool, only(True)] = True

    def params(self, task: str | None, **others: Any) -> PoolingParams:
        return PoolingParams(task, truncate=self.truncate, truncate_prompt_tokens=self.truncate_prompt_tokens, **others)


class PoolingCall(Call):
    def admit(self, prompts: Mapping[str, Any], params: PoolingParams, query: str | None = None) -> None:
        """Each prompt is given under its place in the body, which an error names."""
        options = [self.client.pooling(replace(params, adapter=self.adapter))] * len(prompts)
        try:
            feeds = self.client.poolings(list(prompts.values()), options, query=query, salt=self.salt)
        except PromptError as error:
            place = list(prompts)[error.index]
            raise ApiError(400, f"{place}: {error.problem}", param=place) from None
        self.feeds += feeds
        self.reserve(TOKEN_BYTES * sum(feed.prompt_length for feed in feeds))

    def admit_input(self, body: "InputBody", params: PoolingParams) -> None:
        self.check_sizes(body.input)
        self.admit(placed("input", body.input), params)

    def listing(self, id_prefix: str, entries: Iterable[Json]) -> Json:
        data = ({"index": index, **entry} for index, entry in enumerate(entries))
        head = {"id": f"{id_prefix}-{secrets.token_hex(12)}", "object": "list", "created": int(time.time())}
        return {**head, "data": data, **self.envelope()}

    def envelope(self) -> Json:
        tokens = sum(feed.prompt_length for feed in self.feeds)
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        cut = sum(feed.cut for feed in self.feeds)
        if cut:
            usage["truncated_inputs"] = cut
        return {"model": self.model_name, "usage": usage}


class InputBody(PoolingBody):
    input: PromptsOrEmpty


class EmbeddingBody(InputBody):
    dimensions: SkipValidation[int | None] = None
    encoding_format: Annotated[str, named("float", "base64")] = "float"


class EmbeddingCall(PoolingCall):
    """An embedding of each input."""

    body_type = EmbeddingBody

    def __init__(self, model: ServedModel, body: EmbeddingBody, caller: bytes) -> None:
        super().__init__(model, body, caller)
        self._format = body.encoding_format
        self.admit_input(body, body.params("embed", dimensions=body.dimensions))

    def whole(self, pieces: Sequence[Piece]) -> Json:
        vectors = (_encoded(feed.pooled().numpy(), self._format) for feed in self.feeds)
        return self.listing("embd", ({"object": "embedding", "embedding": vector} for vector in vectors))


Activation = Annotated[bool | None, Field(description="False gives logits, or vectors that are not normalised.")]


class PoolBody(EmbeddingBody):
    task: SkipValidation[str | None] = Field(None, description="By default, the one that the model was made for.")
    use_activation: Activation = None


class PoolCall(PoolingCall):
    """The outputs of any pooling task: a vector for each input, or a row for each of its tokens."""

    body_type = PoolBody

    def __init__(self, model: ServedModel, body: PoolBody, caller: bytes) -> None:
        super().__init__(model, body, caller)
        self._format = body.encoding_format
        params = body.params(body.task, dimensions=body.dimensions, normalize=body.use_activation)
        self.admit_input(body, params)
        pooling = self.client.pooling(params)
        if pooling.per_token:
            width = len(self.client.labels) if pooling.classifies else self.client.embedding_width(pooling)
            self.reserve(4 * width * sum(feed.prompt_length for feed in self.feeds))

    def whole(self, pieces: Sequence[Piece]) -> Json:
        outputs = (_encoded(feed.pooled().numpy(), self._format) for feed in self.feeds)
        return self.listing("pool", ({"object": "pooling", "data": output} for output in outputs))


class ClassifyBody(InputBody):
    use_activation: Activation = None


class ClassifyCall(PoolingCall):
    """The likeliest label of each input, and the probabilities of all labels."""

    body_type = ClassifyBody

    def __init__(self, model: ServedModel, body: ClassifyBody, caller: bytes) -> None:
        super().__init__(model, body, caller)
        self.admit_input(body, body.params("classify", normalize=body.use_activation))

    def whole(self, pieces: Sequence[Piece]) -> Json:
        return self.listing("classify", (self._entry(feed.pooled().numpy()) for feed in self.feeds))

    def _entry(self, probabilities: NDArray[np.float32]) -> Json:
        label = self.client.labels[probabilities.argmax()]
        return {"label": label, "probs": probabilities.tolist(), "num_classes": len(probabilities)}


def _encoded(values: NDArray[np.float32], encoding: str) -> object:
    if encoding == "base64":
        return base64.b64encode(values.astype("<f4").tobytes()).decode()
    return values.tolist() if values.ndim == 1 else (row.tolist() for row in values)


def placed(name: str, prompts: Sequence[Any]) -> dict[str, Any]:
    return {f"{name}[{index}]": prompt for index, prompt in enumerate(prompts)}
