"""Whole chats on a tiny model that is made to say a given text. Python and the server must give the same reply."""

import json
from contextlib import contextmanager
from enum import Enum
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

from model_executor import RequestError, Runner, SamplingParams
from model_executor.core.registry import FORMATS
from model_executor.core.results import tool_calls_of
from tests.requests.test_formats import TOOLS, Talk
from tests.support.dialects import DIALECTS, Dialect, Script, speaker
from tests.support.serving import ROOT, hosted, user

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HI = [user("Hi")]
BOOK = {"title": "1984", "year": 1949}


def tool(parameters, **more):
    return {"type": "function", "function": {"name": "find", "parameters": parameters, **more}}


def summary(reasoning, content, calls):
    return reasoning or "", content or "", [(each["function"]["name"], each["function"]["arguments"]) for each in calls]


def parsed(reply):
    return *reply[:2], [(name, json.loads(arguments)) for name, arguments in reply[2]]


class Model:
    def __init__(self, dialect, runner, api, script):
        self.dialect, self.runner, self.api = dialect, runner, api
        self.written = Talk(dialect.template).written
        self.will_say = lambda text: script.set(runner.tokenizer.encode(text))

    def reply(self, text, messages=HI, params=None, **options):
        """The finish reason and the reply, on which all four ways to ask agree."""
        self.will_say(text)
        params = {"temperature": 0, "max_new_tokens": 300} | (params or {})
        [result] = self.runner.chat(messages, SamplingParams(**params), **options)
        reply = summary(result.reasoning, result.content, result.tool_calls)
        pieces = list(self.runner.stream(messages, SamplingParams(**params), **options))
        texts = ("".join(getattr(piece, name) for piece in pieces) for name in ("reasoning", "content"))
        assert summary(*texts, tool_calls_of([event for piece in pieces for event in piece.events])) == reply
        assert ("".join(piece.text for piece in pieces), pieces[-1].finish_reason) == (
            result.text,
            result.finish_reason,
        )
        reason = "tool_calls" if result.tool_calls and result.finish_reason == "stop" else result.finish_reason
        body = {"messages": messages, **params, **options}
        assert self.answer(**body) == self._streamed(body) == (reason, reply)
        self.result = result
        return reason, reply

    def answer(self, **body):
        answer = self.api.post(CHAT, **{"messages": HI, "temperature": 0} | body).json()
        assert "error" not in answer, answer
        [choice], self.usage = answer["choices"], answer["usage"]
        message = choice["message"]
        reply = summary(message.get("reasoning_content"), message["content"], message.get("tool_calls", []))
        return choice["finish_reason"], reply

    def _streamed(self, body):
        choices = [chunk["choices"][0] for chunk in self.api.events(CHAT, **body)]
        deltas = [choice["delta"] for choice in choices]
        calls = {}
        for part in (part for delta in deltas for part in delta.get("tool_calls", ())):
            call = calls.setdefault(part["index"], {"function": part["function"] | {"arguments": ""}})
            call["function"]["arguments"] += part["function"]["arguments"]
        texts = ("".join(delta.get(name) or "" for delta in deltas) for name in ("reasoning_content", "content"))
        return choices[-1]["finish_reason"], summary(*texts, calls.values())

    def prompt(self, messages, **options):
        self.reply("", messages, {"max_new_tokens": 1}, **options)
        assert self.usage["prompt_tokens"] == len(self.result.prompt_token_ids)
        return self.runner.tokenizer.decode(self.result.prompt_token_ids)


@pytest.fixture(scope="module")
def serving(saved, tmp_path_factory):
    @contextmanager
    def serve(dialect):
        folder, script = speaker(saved, tmp_path_factory.mktemp("speaker"), dialect), Script()
        settings = {"device": "cpu", "warmup": False, "kv_cache_tokens": 4096, "max_model_len": 4000}
        sampling = SamplingParams(logits_processor=script)
        with Runner(folder, sampling=sampling, **settings) as runner, hosted(runner) as api:
            yield Model(dialect, runner, api, script)

    return serve


@pytest.fixture(scope="module", params=DIALECTS)
def each(serving, request):
    with serving(DIALECTS[request.param]) as model:
        yield model


@pytest.fixture(scope="module")
def qwen(serving):
    with serving(DIALECTS["qwen3"]) as model:
        yield model


@pytest.mark.slow
def test_a_call_and_its_result_make_a_round_trip(each):
    thought = "Hm" * each.dialect.reasons
    text = each.written(thought, "", [("find", BOOK)])
    reason, reply = each.reply(text, tools=TOOLS[:1])
    assert (reason, parsed(reply)) == ("tool_calls", (thought, "", [("find", BOOK)]))
    assert each.result.text == text
    result = {"role": "tool", "tool_call_id": each.result.tool_calls[0]["id"], "content": "By Orwell"}
    history = [*HI, each.result.message, result]
    [answer] = each.runner.chat(history, SamplingParams(max_new_tokens=1), tools=TOOLS[:1])
    prompt = each.runner.tokenizer.decode(answer.prompt_token_ids)
    assert thought in prompt and "1949" in prompt and "By Orwell" in prompt


@pytest.mark.slow
@pytest.mark.parametrize("choice", [{"tool_choice": "required"}, {}], ids=["forced", "strict"])
def test_a_held_call_has_only_the_declared_arguments(each, choice):
    """The model wants another key, and once the grammar has stopped it, it says anything."""
    thought = "Hm" * each.dialect.reasons
    schema = {"type": "object", "properties": {"kind": {"enum": ["1984", "2001"]}, "seen": {"type": "boolean"}}}
    tools = [tool(schema | {"required": ["kind", "seen"]}, strict=not choice)]
    each.will_say(each.written(thought, "", [("find", {"wrong": 1})]))
    reason, reply = each.answer(tools=tools, parallel_tool_calls=False, max_tokens=300, **choice)
    reasoning, _, [(name, arguments)] = parsed(reply)
    assert (reason, reasoning, name, list(arguments)) == ("tool_calls", thought, "find", ["kind", "seen"])
    jsonschema.validate(arguments, schema)


def test_a_schema_holds_the_answer_after_free_reasoning(each):
    thought = "Not JSON" * each.dialect.reasons
    each.will_say(each.written(thought, "Words", []))
    params = SamplingParams(temperature=0, json_schema={"enum": ["yes", "no"]}, max_new_tokens=99)
    [result] = each.runner.chat(HI, params)
    assert (result.reasoning or "", result.finish_reason) == (thought, "stop")
    assert result.text == result.content and json.loads(result.text) in ("yes", "no")


def test_a_raw_prompt_is_held_from_its_first_token(qwen):
    qwen.will_say("<think>Hm</think>")
    [result] = qwen.runner.generate("<think>", SamplingParams(json_schema={"const": 7}))
    assert (result.text, result.content, result.reasoning) == ("7", None, None)


@pytest.mark.parametrize("option", [{"tools": TOOLS}, {"reasoning_effort": "none"}, {"continue_final_message": True}])
def test_a_raw_prompt_takes_no_option_of_a_conversation(qwen, option):
    with pytest.raises(RequestError, match=f"{next(iter(option))} needs messages"):
        next(qwen.runner.stream("Hi", **option))


def test_stops_apply_to_the_answer(qwen):
    text = "<think>\nA. B.\n</think>\n\nYes. No."
    assert qwen.reply(text, params={"stop": "."}) == ("stop", ("A. B.", "Yes", []))
    assert qwen.result.text == "<think>\nA. B.\n</think>\n\nYes"
    assert qwen.reply(text, params={"stop": ".", "include_stop_str_in_output": True})[1][1] == "Yes."
    assert qwen.reply(text, params={"stop": "</think>"}) == ("stop", ("A. B.\n", "", []))


def test_whatever_cuts_a_call_gives_the_reason_length(qwen):
    text = qwen.written("", "", [("find", {"title": "Up<pad>!"})])
    cut = "length", ("", "", [("find", '{"title": "Up')])
    assert qwen.reply(text, params={"stop": "<pad>"}, tools=TOOLS) == cut
    assert qwen.reply(text, params={"stop_token_ids": [0]}, tools=TOOLS) == cut
    assert qwen.reply(text[: text.index("<pad>")], tools=TOOLS) == cut
    assert qwen.reply(text, params={"stop": "</tool_call>"}, tools=TOOLS)[0] == "tool_calls"
    assert qwen.reply(text, params={"stop": "Up"}, tools=TOOLS)[0] == "tool_calls"


def test_usage_counts_reasoning_and_cached_tokens(qwen):
    messages = [user("A question that no other test asks, and that fills some pages of the cache.")]
    qwen.will_say("<think>abc</think>de")
    qwen.answer(messages=messages, cache_salt="usage")
    assert qwen.usage["completion_tokens"] == 8 and qwen.usage["prompt_tokens_details"] == {"cached_tokens": 0}
    assert qwen.usage["completion_tokens_details"] == {"reasoning_tokens": 5}
    qwen.answer(messages=messages, cache_salt="usage")
    assert qwen.usage["prompt_tokens_details"]["cached_tokens"] == (qwen.usage["prompt_tokens"] - 1) // 16 * 16
    assert qwen.runner.chat(messages)[0].reasoning_tokens == 5


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        ('{"a": 1}', '{"a": 1}'),
        ({"a": 1}, '{"a": 1}'),
        ('{"a": "cu', '{"a": "cu'),
        ("", "{}"),
        ("null", "{}"),
        (None, "{}"),
    ],
)
def test_arguments_in_a_history(qwen, arguments, shown):
    call = {"id": "1", "type": "function", "function": {"name": "find", "arguments": arguments}}
    history = [*HI, {"role": "assistant", "content": None, "tool_calls": [call]}, {"role": "tool", "content": "?"}]
    assert f'{{"name": "find", "arguments": {shown}}}' in qwen.prompt(history)


def test_every_template_takes_cut_arguments_and_no_calls(each):
    call = {"id": "1", "type": "function", "function": {"name": "find", "arguments": '{"a": "cut short'}}
    history = [*HI, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "?"}]
    assert "cut short" in each.prompt(history)
    answer = {"role": "assistant", "content": "Yes"}
    assert each.prompt([*HI, answer | {"tool_calls": []}, *HI]) == each.prompt([*HI, answer, *HI])


@pytest.mark.parametrize("key", ["reasoning_content", "reasoning", "thinking", "thoughts"])
def test_earlier_reasoning_reaches_the_template_under_any_name(serving, key):
    with serving(DIALECTS["ernie-thinking"]) as ernie:
        prompt = ernie.prompt([*HI, {"role": "assistant", "content": "Yes", key: "Because"}, *HI])
    assert "<think>\nBecause\n</think>\n<response>\nYes" in prompt


def test_how_the_prompt_ends(qwen):
    assert qwen.prompt(HI, reasoning_effort="high").endswith("assistant\n")
    assert qwen.prompt(HI, reasoning_effort="none").endswith("assistant\n<think>\n\n</think>\n\n")
    assert qwen.prompt(HI, add_generation_prompt=False).endswith("Hi<|im_end|>\n")
    begun = [*HI, {"role": "assistant", "content": "Once"}]
    assert qwen.prompt(begun, continue_final_message=True).endswith("\nOnce")
    assert qwen.reply("\nupon", begun, continue_final_message=True) == ("stop", ("", "\nupon", []))
    with pytest.raises(RequestError, match="does not go with add_generation_prompt"):
        qwen.runner.chat(begun, continue_final_message=True, add_generation_prompt=True)


def test_tools_go_with_a_response_format(qwen):
    form = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"const": 7}}}
    qwen.will_say("Words")
    assert qwen.answer(tools=TOOLS, response_format=form, logit_bias={qwen.runner.tokenizer.encode("7")[0]: 50}) == (
        "stop",
        ("", "7", []),
    )
    qwen.will_say(qwen.written("Hm", "", [("find", BOOK)]))
    reason, reply = qwen.answer(tools=TOOLS, response_format=form)
    assert (reason, parsed(reply)) == ("tool_calls", ("Hm", "", [("find", BOOK)]))


@pytest.mark.parametrize("dialect", ["llama3.1", "ernie-thinking"])
def test_with_tools_and_a_schema_the_model_is_free_to_give_either(serving, dialect):
    """Llama's call begins as an answer may, and ERNIE ends a call with a newline."""
    options = {"tools": TOOLS[:1], "response_format": {"type": "json_object"}, "max_tokens": 99}
    with serving(DIALECTS[dialect]) as model:
        for content, calls in (('{"a": 1}', []), ('{"name": "Ada"}', []), ("", [("find", BOOK)])):
            model.will_say(model.written("", content, calls))
            assert parsed(model.answer(**options)[1]) == ("", content, calls)


def test_a_strict_tool_leaves_llamas_other_json_alone(serving):
    with serving(DIALECTS["llama3.1"]) as llama:
        for text in ('{"name": "Ada", "age": 36}', '{"name": "finder"}', '{"name": null}'):
            llama.will_say(text)
            assert llama.answer(tools=[tool({}, strict=True)], max_tokens=40) == ("stop", ("", text, []))


@pytest.mark.parametrize(
    ("given", "place"), [(tool({}) | {"type": "custom"}, "type"), (tool({}, strict="true"), "function.strict")]
)
def test_python_refuses_the_tools_that_the_server_does(qwen, given, place):
    assert qwen.api.post(CHAT, messages=HI, tools=[given]).json()["error"]["param"] == f"tools[0].{place}"
    with pytest.raises(RequestError, match=rf"tools\[0\].{place}"):
        qwen.runner.chat(HI, tools=[given])


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({}, "abc"),
        ({"skip_special_tokens": False}, "a<pad>bc"),
        ({"stop": "b"}, "a"),
        ({"stop": "b", "include_stop_str_in_output": True}, "ab"),
        ({"stop": "b", "min_tokens": 4}, "abc"),
        ({"guided_json": {"const": 7}}, "7"),
        ({"guided_choice": ["ax"]}, "ax"),
        ({"guided_regex": "x{3}"}, "xxx"),
        ({"guided_grammar": 'root ::= "x" "y"'}, "xy"),
        ({"guided_grammar": 'start: "x" "y"'}, "xy"),
        ({"structured_outputs": {"json": {"const": 7}}}, "7"),
        ({"structured_outputs": {"choice": ["ax"]}}, "ax"),
        ({"structured_outputs": {"regex": "x{3}"}}, "xxx"),
        ({"structured_outputs": {"grammar": 'root ::= "x" "y"'}}, "xy"),
        (
            {"store": False, "user": "u", "metadata": {"a": "b"}, "safety_identifier": "s", "prompt_cache_key": "k"},
            "abc",
        ),
    ],
)
def test_fields_of_both_routes(qwen, fields, text):
    qwen.will_say("a<pad>bc")
    assert qwen.answer(reasoning_effort="none", **fields) == ("stop", ("", text, []))
    assert qwen.api.complete("Hi", temperature=0, extra_body=fields).choices[0].text == text


def test_bad_words(qwen):
    qwen.will_say("abc")
    for text in (
        qwen.answer(bad_words=["ab"], max_tokens=3)[1][1],
        qwen.api.complete("Hi", temperature=0, max_tokens=3, extra_body={"bad_words": ["ab"]}).choices[0].text,
    ):
        assert text.startswith("a") and "ab" not in text


def test_a_prompt_that_is_too_long_has_openais_code(qwen):
    for size in (4001, 10**6):
        text = "x" * size
        for route, body in ((CHAT, {"messages": [user(text)]}), (COMPLETIONS, {"prompt": ["Hi", text]})):
            answer = qwen.api.post(route, **body)
            assert (answer.status_code, answer.json()["error"]["code"]) == (400, "context_length_exceeded")


class Colour(Enum):
    RED = "red"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]


class Order(pydantic.BaseModel):
    sizes: set[int]
    file: Path
    data: bytes
    stock: dict[Colour, int]
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]


def test_a_tools_schema_is_a_hint_unless_it_is_strict(qwen):
    order = {"sizes": [1, 2], "file": "a/b", "data": "x", "stock": {"red": 1}, "pet": {"kind": "dog"}}
    qwen.will_say(qwen.written("", "", [("find", order)]))
    reason, reply = qwen.answer(tools=[tool(Order.model_json_schema())], tool_choice="required")
    assert (reason, parsed(reply)[2]) == ("tool_calls", [("find", order)])
    with pytest.raises(RequestError, match="uniqueItems"):
        qwen.runner.chat(HI, tools=[tool(Order.model_json_schema(), strict=True)])


def test_a_schema_may_ask_for_more_properties(qwen):
    schema = {"type": "object", "properties": {"title": {"type": "string"}}, "additionalProperties": True}
    _, reply = qwen.reply(qwen.written("", "", [("find", BOOK)]), tools=[tool(schema)], tool_choice="required")
    assert parsed(reply)[2] == [("find", BOOK)]


def test_a_python_function_is_a_tool(qwen):
    def find(title: str):
        """Look a book up.

        Args:
            title: Its title.
        """

    qwen.will_say(qwen.written("", "", [("find", {"title": "1984"})]))
    [result] = qwen.runner.chat(HI, tools=[find])
    assert result.tool_calls[0]["function"] == {"name": "find", "arguments": '{"title": "1984"}'}
    assert "Look a book up." in qwen.runner.tokenizer.decode(result.prompt_token_ids)


def test_the_manuals_format_is_chosen_by_its_signs(serving, monkeypatch):
    monkeypatch.setitem(FORMATS, "house", FORMATS["hermes"])  # so that it is removed afterwards
    manual = (ROOT / "docs" / "reply-formats.md").read_text().partition("## Add a format")[2]
    exec(manual.split("```")[1].removeprefix("python"), {"__name__": "manual"})
    template = "{{ tools | tojson if tools }} <plan></plan> <call> {% for m in messages %}{{ m.content }}{% endfor %}"
    with serving(Dialect("house", template)) as house:
        for choice in ("auto", "required"):
            reply = house.reply('<plan>Hm</plan><call>find {"year": 1}', tools=TOOLS, tool_choice=choice)
            assert reply == ("tool_calls", ("Hm", "", [("find", '{"year": 1}')]))
