"""/tokenize: the ids that a prompt or a conversation would reach the model as."""

from __future__ import annotations

from collections.abc import Sequence

from model_executor.server.calls import Call, ServedModel
from model_executor.server.chat import read_messages
from model_executor.server.media import MediaReader
from model_executor.server.protocol import Fields, Json, string
from model_executor.server.tools import Tools
from model_executor.types.prompt import Prompt
from model_executor.types.results import Piece
from model_executor.types.values import boolean


class TokenizeCall(Call):
    def __init__(self, model: ServedModel, body: Fields) -> None:
        super().__init__(model, body)
        is_chat = "messages" in body
        prompt = read_messages(model, body, Tools(body)) if is_chat else Prompt(text=body.need("prompt", string))
        special = body.take("add_special_tokens", boolean, not is_chat)
        body.finish()
        model.parts.admission.check_size(prompt)
        prompt = MediaReader(model.options).resolve(prompt)
        self._tokens = model.parts.prompts.read(prompt, add_special_tokens=special).token_ids

    def whole(self, pieces: Sequence[Piece]) -> Json:
        limit = self.model.parts.admission.max_length
        return {"tokens": self._tokens, "count": len(self._tokens), "max_model_len": limit}
