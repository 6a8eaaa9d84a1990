"""The fields of a call that say how to generate."""

from dataclasses import fields
from typing import TYPE_CHECKING, Annotated, Any, get_type_hints

from pydantic import Field, SkipValidation, create_model, model_validator

from model_executor.core.errors import RequestError
from model_executor.core.params import ANSWER_FORMS, SamplingParams
from model_executor.core.strict_json import Json
from model_executor.server.fields import Fields, Problem, named, whole_number
from model_executor.server.protocol import field_error

MAX_STOPS = 64  # Each is searched for on the engine's thread, after every token.
MAX_STOP_LENGTH = 1024
MAX_STOP_IDS = 1024
MAX_BAD_WORD_CHARACTERS = 2**14  # of all of them
MAX_RULE_IDS = 2**14  # in all of `bad_words_ids`, and again of `sequence_bias`. They too are matched after every token.
MAX_NGRAM = 128

# These have another form in OpenAI's API, or none that JSON could carry.
_NOT_PLAIN = ("max_new_tokens", "logprobs", "prompt_logprobs", "logits_processor", "return_", "adapter")
_PLAIN = [spec.name for spec in fields(SamplingParams) if spec.name != "n" and not spec.name.startswith(_NOT_PLAIN)]
_LENGTHS = ("max_completion_tokens", "max_tokens", "max_new_tokens")

if TYPE_CHECKING:
    _PlainFields = Fields
else:  # `SamplingParams` checks them itself, as it does in Python.
    _types = get_type_hints(SamplingParams, localns={"Tensor": Any})
    _PlainFields = create_model(
        "_PlainFields", __base__=Fields, **{name: (SkipValidation[_types[name]], None) for name in _PLAIN}
    )


class DescribedSchema(Fields):
    name: str | None = None
    description: str | None = None
    content: Json = Field({}, alias="schema")
    strict: bool | None = Field(None, description="A schema is always enforced.")


class ResponseFormat(Fields):
    type: Annotated[str, named("text", "json_object", "json_schema")]
    json_schema: DescribedSchema | None = None

    @model_validator(mode="after")
    def _schema_has_its_type(self) -> "ResponseFormat":
        if self.json_schema is not None and self.type != "json_schema":
            raise Problem('needs the type "json_schema".', "json_schema")
        return self

    def enforced(self) -> Json | None:
        if self.json_schema is not None:
            return self.json_schema.content
        return {"text": None, "json_object": {"type": "object"}, "json_schema": {}}[self.type]


class StructuredOutputs(Fields):
    """vLLM's. Each field is checked as the sampling option that it stands for."""

    json_schema: Any = Field(None, alias="json")
    guided_choice: Any = Field(None, alias="choice")
    guided_regex: Any = Field(None, alias="regex")
    guided_grammar: Any = Field(None, alias="grammar")
    json_object: bool = False


class PlainFields(_PlainFields):
    """The sampling options under their own names, which every API takes."""

    def plain_params(self, **own: Any) -> SamplingParams:
        """`own` are the options that an API spells in its own way."""
        options = {name: getattr(self, name) for name in _PLAIN}
        stop_ids = options["stop_token_ids"]
        if isinstance(stop_ids, list) and len(stop_ids) > MAX_STOP_IDS:
            raise field_error("stop_token_ids", f"has {len(stop_ids)} entries, but the limit is {MAX_STOP_IDS}.")
        if options["top_p"] == 0 and options["top_p"] is not False:  # OpenAI's way to keep the best token
            options["top_p"] = 1e-30
        given = {name: value for name, value in own.items() if value is not None}
        for name, value in given.items():
            if options.get(name) not in (None, value):
                raise field_error(name, "does not go with this API's own field for it. Give one of them.")
        params = SamplingParams(**options | given)
        _require_cheap_rules(params)
        return params


def _require_cheap_rules(params: SamplingParams) -> None:
    biased = [tokens for tokens, _ in params.sequence_bias or ()]
    for name, sequences in (("bad_words_ids", params.bad_words_ids or ()), ("sequence_bias", biased)):
        count = sum(map(len, sequences))
        if count > MAX_RULE_IDS:
            raise field_error(name, f"has {count} token ids in all, but the limit is {MAX_RULE_IDS}.")
    if (params.no_repeat_ngram_size or 0) > MAX_NGRAM:
        raise field_error("no_repeat_ngram_size", f"is {params.no_repeat_ngram_size}, but the limit is {MAX_NGRAM}.")


class SamplingFields(PlainFields):
    max_completion_tokens: Annotated[int | None, whole_number(0)] = None
    max_tokens: Annotated[int | None, whole_number(0)] = None
    max_new_tokens: Annotated[int | None, whole_number(0)] = None
    min_tokens: Annotated[int | None, whole_number(0)] = Field(None, description="The same as min_new_tokens.")
    response_format: ResponseFormat | None = None
    guided_json: Any = Field(None, description="The same as json_schema.")
    structured_outputs: StructuredOutputs | None = None

    def length(self, fewest: int) -> int | None:
        """The limit on new tokens, under any of its names."""
        given = {name: getattr(self, name) for name in _LENGTHS if name in self.model_fields_set}
        for name, count in given.items():
            if count < fewest:
                raise field_error(name, f"is {count}, but must be a whole number, {fewest} or more.")
        if len(set(given.values())) > 1:
            first, *others = given
            raise field_error(first, f"and {' and '.join(others)} differ. Give one of them.")
        return next(iter(given.values()), None)

    def params(self, **others: Any) -> SamplingParams:
        """`others` are the options that each route spells in its own way."""
        if self.min_tokens is not None and vars(self)["min_new_tokens"] not in (None, self.min_tokens):
            raise field_error("min_tokens", "and min_new_tokens differ. Give one of them.")
        return self.plain_params(min_new_tokens=self.min_tokens, **self._answer_form(), **others)

    def _answer_form(self) -> Json:
        """The sampling option that holds the answer, whichever field has asked for it."""
        asked = {name: (name, getattr(self, name)) for name in ANSWER_FORMS}
        asked["guided_json"] = ("json_schema", self.guided_json)
        if self.response_format is not None:
            asked["response_format"] = ("json_schema", self.response_format.enforced())
        if (outputs := self.structured_outputs) is not None:
            for name in ANSWER_FORMS:
                asked[f"structured_outputs.{StructuredOutputs.model_fields[name].alias}"] = name, getattr(outputs, name)
            if outputs.json_object:
                asked["structured_outputs.json_object"] = ("json_schema", {"type": "object"})
        given = {field: option for field, option in asked.items() if option[1] is not None}
        if len(given) > 1:
            raise RequestError(f"Give only one of {' and '.join(given)}.")
        return dict(given.values())
