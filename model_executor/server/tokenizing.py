"""/tokenize, /detokenize and /tokenizer_info."""

from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import Field

from model_executor.core.errors import RequestError
from model_executor.core.prompt import Prompt
from model_executor.core.results import Piece
from model_executor.core.strict_json import Json
from model_executor.core.values import brief
from model_executor.server.calls import Body, Call, ServedModel
from model_executor.server.fields import at_most
from model_executor.server.media import MediaReader
from model_executor.server.messages import ConversationFields, Messages
from model_executor.server.protocol import field_error

MAX_DETOKENIZED = 2**20


class TokenizeBody(Body, ConversationFields):
    prompt: str | None = Field(None, description="In place of messages.")
    messages: Messages = Field([])
    add_special_tokens: bool | None = Field(None, description="By default, only to a prompt.")


class TokenizeCall(Call):
    """The token ids that the model would get for a prompt or for messages."""

    body_type = TokenizeBody

    def __init__(self, model: ServedModel, body: TokenizeBody, caller: bytes) -> None:
        super().__init__(model, body, caller)
        if body.prompt is not None:
            for name in sorted(body.model_fields_set & ConversationFields.model_fields.keys()):
                raise field_error(name, "does not go with a prompt. Leave one of them out.")
            prompt = Prompt(text=body.prompt)
        elif "messages" in body.model_fields_set:
            prompt = MediaReader(model.options).resolve(self.client.prompts.from_chat(body.conversation()))
        else:
            raise field_error("prompt", "is missing.")
        special = body.prompt is not None if body.add_special_tokens is None else body.add_special_tokens
        if prompt.text == "":  # No model can run it, but a client that counts tokens may ask.
            self._tokens = _tokenizer_of(model).encode("", add_special_tokens=special)
        else:
            self._tokens = self.client.prompts.read(prompt, add_special_tokens=special).token_ids

    def whole(self, pieces: Sequence[Piece]) -> Json:
        return {"tokens": self._tokens, "count": len(self._tokens), "max_model_len": self.client.max_length}


class DetokenizeBody(Body):
    tokens: Annotated[list[int], at_most(MAX_DETOKENIZED)]


class DetokenizeCall(Call):
    """The text of token ids, with their special tokens."""

    body_type = DetokenizeBody

    def __init__(self, model: ServedModel, body: DetokenizeBody, caller: bytes) -> None:
        super().__init__(model, body, caller)
        tokenizer = _tokenizer_of(model)
        size = len(tokenizer)
        for index, token in enumerate(body.tokens):
            if not 0 <= token < size:
                raise field_error(f"tokens[{index}]", f"is {brief(token)}, but the tokenizer has {size} tokens.")
        self._text = tokenizer.decode(body.tokens, skip_special_tokens=False, clean_up_tokenization_spaces=False)
        self.reserve(len(self._text))

    def whole(self, pieces: Sequence[Piece]) -> Json:
        return {"prompt": self._text}


def describe_tokenizer(model: ServedModel) -> Json:
    tokenizer = _tokenizer_of(model)
    return {
        "tokenizer_class": type(tokenizer).__name__,
        **tokenizer.special_tokens_map,
        "model_max_length": model.client.max_length,
        "chat_template": model.client.settings.chat_template or tokenizer.chat_template,
    }


def _tokenizer_of(model: ServedModel) -> Any:
    if model.client.tokenizer is None:
        raise RequestError("The model has no tokenizer.")
    return model.client.tokenizer
