"""What published templates cannot take. Each is cut down to its quirk, and every way in must give one prompt."""

import re

import pytest

from model_executor import RequestError
from model_executor.requests.conversation import Conversation
from tests.requests.test_formats import Talk
from tests.support.dialects import DIALECTS
from tests.support.reciting import TEMPLATE as QWEN
from tests.support.reciting import reciting
from tests.support.serving import user

PLAIN = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"
SYSTEM_FIRST = "{% for m in messages[1:] if m.role == 'system' %}{{ raise_exception('System first.') }}{% endfor %}"
SKIPS_SYSTEM = (
    "{% for m in messages %}{% if loop.first or m.role != 'system' %}"
    "<{{ m.role }}>{{ m.content }}{% endif %}{% endfor %}"
)
NEMO = (
    "{% for m in messages if m.role in ('user', 'assistant') and not m.tool_calls %}"
    "{{ raise_exception('Alternate.') if (m.role == 'user') != loop.index is odd }}{% endfor %}"
    "{% for m in messages if m.role != 'system' %}{% if m.tool_calls %}[TOOL_CALLS]{{ m.tool_calls[0].function.name }}"
    "{% else %}<{{ m.role }}>{{ messages[0].content ~ '\\n\\n' if loop.last and m.role == 'user'"
    " and messages[0].role == 'system' }}{{ m.content }}{% endif %}{% endfor %}"
)
RESULT = {"role": "tool", "tool_call_id": "1", "content": "R"}


def system(content):
    return {"role": "system", "content": content}


def answer(content):
    return {"role": "assistant", "content": content}


def calling(content=None):
    return answer(content) | {"tool_calls": [{"id": "1", "function": {"name": "f", "arguments": '{"a": 1}'}}]}


def rendered(template, messages, **options):
    return Talk(template).chat.render(Conversation(messages, **options)).text


@pytest.mark.parametrize("template", [SYSTEM_FIRST + PLAIN, SKIPS_SYSTEM], ids=["refuses", "skips"])
@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        ([system("A"), system("B"), user("C")], "<system>A\nB<user>C"),
        ([system("A"), user("B"), system("C"), user("D")], "<system>A<user>B\nC\nD"),
        ([user("A"), answer("B"), system("C")], "<user>A<assistant>B<user>C"),
        ([user([{"type": "text", "text": "A"}]), system("B")], "<user>A\nB"),
    ],
)
def test_a_template_that_takes_a_system_message_only_first(template, messages, expected):
    assert rendered(template, messages) == expected
    assert rendered(PLAIN, messages).count("<system>") == sum(each["role"] == "system" for each in messages)


def test_every_route_moves_a_late_system_message_alike(saved, tmp_path):
    messages = [user("A"), answer("B"), system("C"), user("D")]
    with reciting(saved, tmp_path, SYSTEM_FIRST + PLAIN) as api:
        api.post("/v1/chat/completions", messages=messages)
        api.post("/v1/responses", input=messages)
        api.post("/v1/messages", messages=messages, max_tokens=1)
        assert api.prompts == ["<user>A<assistant>B<user>C\nD"] * 3


@pytest.mark.parametrize(
    ("later", "expected"),
    [
        ([], "<user>S\n\nQ"),
        ([calling(), RESULT], "<user>S\n\nQ[TOOL_CALLS]f<tool>R"),
        (
            [calling("A"), RESULT, calling("B"), RESULT],
            "<user>S\n\nQ[TOOL_CALLS]f<tool>R<assistant>A\nB[TOOL_CALLS]f<tool>R",
        ),
        ([calling("A"), RESULT, answer("B"), user("C")], "<user>Q[TOOL_CALLS]f<tool>R<assistant>A\nB<user>S\n\nC"),
    ],
)
def test_an_agents_turns_on_mistral_nemo(later, expected):
    assert rendered(NEMO, [system("S"), user("Q"), *later]) == expected


@pytest.mark.parametrize("function", [{"name": "f"}, {"name": "f", "description": None, "parameters": None}])
@pytest.mark.parametrize("wrapped", [False, True])
def test_a_tool_is_completed_only_for_a_template_that_fails_on_it(function, wrapped):
    tool = {"type": "function", "function": function} if wrapped else function
    picky = "{% for t in tools or [] %}{{ t.function.name + t.function.description }}"
    picky += "{{ t.function.parameters.properties.items() | list }}{% endfor %}"
    assert rendered(picky + PLAIN, [user("Q")], tools=[tool]) == "f[]<user>Q"
    assert rendered("{{ tools }}" + PLAIN, [user("Q")], tools=[tool]) == f"{[tool]}<user>Q"


@pytest.mark.parametrize(
    ("known", "given", "expected"),
    [
        (["low", "medium", "xhigh"], "high", "xhigh True"),
        (["low", "medium", "xhigh"], "medium", "medium True"),
        (["low", "medium", "high"], "none", "low False"),
        (["none", "high"], "minimal", "high True"),
        (["none", "high"], "none", "none False"),
    ],
)
def test_a_template_gets_the_nearest_effort_that_it_takes(known, given, expected):
    template = "{{ raise_exception('No.') if reasoning_effort is defined and reasoning_effort not in " + f"{known} }}}}"
    template += "{{ reasoning_effort }} {{ enable_thinking }}" + PLAIN
    assert rendered(template, [user("Q")], reasoning_effort=given) == f"{expected}<user>Q"
    with pytest.raises(RequestError, match="No"):
        rendered(template, [user("Q")], chat_template_kwargs={"reasoning_effort": "max"})


def test_gpt_oss_gets_one_of_its_three_efforts():
    template = "{# <|start|><|channel|><|message|> #}{{ reasoning_effort }}" + PLAIN
    shown = [rendered(template, [user("")], reasoning_effort=effort) for effort in ("none", "medium", "max")]
    assert shown == ["low<user>", "medium<user>", "high<user>"]


def test_reasoning_is_read_where_the_template_only_opens_it():
    assert Talk(PLAIN + "<think>").read("Hm</think>Yes") == ("Hm", "Yes", [])


def test_calls_that_a_hermes_template_leaves_out_are_written_in_their_tags():
    prompt = rendered("{# <tool_call> #}" + PLAIN, [user("Q"), calling("A"), RESULT])
    assert prompt == '<user>Q<assistant>A\n<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call><tool>R'


@pytest.mark.parametrize("template", [QWEN, PLAIN], ids=["shows calls", "shows none"])
def test_a_message_with_calls_cannot_be_continued(template):
    with pytest.raises(RequestError, match="cannot go on with a message that has tool_calls"):
        rendered(template, [user("Q"), calling("A")], continue_final_message=True)


def calls_and_results(ids, answered):
    """A call of each of f, g and h with these ids, and a result for each of `answered`. None is no id."""
    calls = [{"function": {"name": name, "arguments": {}}} for name in "fgh"]
    calls = [call if each is None else call | {"id": each} for call, each in zip(calls, ids, strict=True)]
    results = [{"role": "tool", "tool_call_id": each, "content": f"R{each or ''}"} for each in answered]
    return [user("Q"), answer("") | {"tool_calls": calls}, *results]


@pytest.mark.parametrize("dialect", ["qwen3", "qwen3.5", "glm4.7", "deepseek-v3.1", "mistral-v3"])
@pytest.mark.parametrize(
    ("ids", "answered", "expected"),
    [
        ("123", "123", "f g h R1 R2 R3"),
        ("123", "312", "h f g R3 R1 R2"),
        ("123", "2", "g f h R2"),
        ("123", "x2", "f g h Rx R2"),
        ("112", "121", "f g h R1 R2 R1"),
        ([None] * 3, [None] * 3, "f g h R R R"),
    ],
)
def test_calls_stand_in_the_order_of_their_results(dialect, ids, answered, expected):
    prompt = rendered(DIALECTS[dialect].template, calls_and_results(ids, answered))
    assert re.findall(r"\b(?:[fgh]|R\w?)\b", prompt) == expected.split()


def gemma(joins_turns):
    """Gemma 4's: a call's results come before its message's text, and any text there ends the turn.

    The later ones go on with the turn in an assistant's next message, and show reasoning also where there is no call.
    """
    return (
        "{% for m in messages %}{% if m.role != 'tool' %}"
        "{% set before = messages[:loop.index0] | rejectattr('role', 'eq', 'tool') | list %}"
        "{% set role = m.role | replace('assistant', 'model') %}"
        "{{ '<' ~ role ~ '>' if role != 'model' or before[-1].role != 'assistant' }}"
        "{{ '(' ~ m.reasoning ~ ')' if m.reasoning and (m.tool_calls or " + str(joins_turns) + ") }}"
        "{% for c in m.tool_calls or [] %}<|tool_call>{{ c.function.name }}<tool_call|>{% endfor %}"
        "{% for r in messages if m.tool_calls and r.role == 'tool' %}{% set found = namespace(name=r.name) %}"
        "{% for c in m.tool_calls if c.get('id') == r.get('tool_call_id') %}{% set found.name = c.function.name %}"
        "{% endfor %}[{{ found.name }}:{{ r.content }}]{% endfor %}{{ m.content }}"
        + "{% set continues_into_next = role == 'model' and loop.nextitem.role == 'assistant' %}" * joins_turns
        + "{{ '<end>' if m.content and not " + ("continues_into_next" if joins_turns else "false") + " }}"
        "{% endif %}{% endfor %}"
    )  # fmt: skip


@pytest.mark.parametrize("text", ["A", [{"type": "text", "text": "A"}], "\n", None])
@pytest.mark.parametrize(("joins_turns", "with_text"), [(True, "(T)A"), (False, "A<end><model>(T)")])
def test_gemmas_text_stays_before_its_calls_and_the_turn_stays_open(text, joins_turns, with_text):
    prompt = rendered(gemma(joins_turns), [user("Q"), calling(text) | {"reasoning": "T"}, RESULT])
    said = "(T)" if text in ("\n", None) else with_text
    assert prompt == f"<user>Q<end><model>{said}<|tool_call>f<tool_call|>[f:R]"


@pytest.mark.parametrize("ids", ["123", [None] * 3])
@pytest.mark.parametrize("names", [None, "hfg"])
def test_gemmas_results_without_ids_name_their_own_functions(ids, names):
    question, calls, *results = calls_and_results(ids, [None] * 3)
    results = [result | {"name": name} for result, name in zip(results, names or [None] * 3, strict=True)]
    assert rendered(gemma(True), [question, calls, *results]).endswith("[{}:R][{}:R][{}:R]".format(*names or "fgh"))


# gpt-oss's joins the default of an `enum` or a `oneOf` to a string.
JOINS_DEFAULTS = (
    "{% for t in tools or [] %}{{ raise_exception('Reserved.') if t.function.name == 'python' }}"
    "{% for name, p in t.function.parameters.properties.items() %}"
    "{{ name + '=' + p.default if p.default is defined and (p.enum or p.oneOf) }}{% endfor %}{% endfor %}"
) + PLAIN


def tools_with(level, name="g"):
    properties = {"a": {"type": "integer", "default": 1}, "level": level, "z": {"type": "string"}}
    functions = [{"name": "f"}, {"name": name, "parameters": {"properties": properties}}, {"name": "h"}]
    return [{"type": "function", "function": function} for function in functions]


@pytest.mark.parametrize(
    ("level", "cause"),
    [
        ({"type": "integer", "enum": [1, 2], "default": 2}, "enum: [1, 2] with default: 2"),
        ({"default": None, "enum": ["a", None]}, "default: None with enum: ['a', None]"),
        ({"oneOf": [{}], "default": True, "description": "D"}, "oneOf: [{}] with default: True"),
    ],
)
def test_a_parameter_that_the_template_fails_on_is_named(level, cause):
    with pytest.raises(RequestError) as caught:
        rendered(JOINS_DEFAULTS, [user("Q")], tools=tools_with(level))
    assert f"cannot show the tool 'g': its parameter 'level' has {cause}. " in str(caught.value)


def test_a_tool_is_blamed_only_for_its_own_fault():
    level = {"enum": ["a"], "default": "a"}
    assert rendered(JOINS_DEFAULTS, [user("Q")], tools=tools_with(level)) == "level=a<user>Q"
    with pytest.raises(RequestError, match=r"cannot show the tool 'python'\. .*Reserved"):
        rendered(JOINS_DEFAULTS, [user("Q")], tools=tools_with(level, "python"))
    picky = "{{ raise_exception('No results.') if messages[-1].role == 'tool' }}" + JOINS_DEFAULTS
    with pytest.raises(RequestError, match=r"^The chat template refused the messages: No results"):
        rendered(picky, [user("Q"), calling(), RESULT], tools=tools_with(level))
