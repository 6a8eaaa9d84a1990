"""`Format`: what all families share. It is also the format of a template that has no form for calls."""

from __future__ import annotations

import re
import secrets
from collections.abc import Mapping
from itertools import starmap
from typing import Any, ClassVar

from model_executor.core.params import EFFORTS
from model_executor.core.registry import FORMATS, is_built_in
from model_executor.requests.formats import json_calls
from model_executor.requests.formats.turns import calls_as_answered, with_results
from model_executor.requests.history import Message
from model_executor.requests.reader import ReplyForm, ReplyReader, Stage
from model_executor.requests.rules import NEWLINES, Rules
from model_executor.requests.scanner import NEWLINES as NEWLINE_RUN
from model_executor.requests.scanner import Steps


class Format:
    """A reply is reasoning between two tags, and then content and calls. Here a call is a bare JSON object."""

    signs: ClassVar[tuple[str, ...]] = ()  # A template that holds them all has this format.
    reasoning_tags: tuple[str, str] | None = ("<think>", "</think>")  # These count if the template holds either,
    answer_tags: tuple[str, ...] = ()  # and these, around the content, if it holds them.
    opener = ""  # of a call, or of a list of calls. Without one, a call can only come first.
    other_openers: tuple[str, ...] = ()  # that the model writes too. They are read, but no grammar asks for one.
    call_tags: tuple[str, ...] = ()  # the other markers of a call
    repeats_opener = True  # for each call
    after_reasoning = ""  # what must follow it before the answer
    efforts: tuple[str, ...] = EFFORTS  # the levels that the model knows, where its template takes any word

    def __init__(self, template: str) -> None:
        if self.reasoning_tags and not any(tag in template for tag in self.reasoning_tags):
            self.reasoning_tags = None
        self.answer_tags = tuple(tag for tag in self.answer_tags if tag in template)
        knows_calls = type(self) is not Format and self.opener in template
        self.shows_tools = knows_calls and re.search(r"\btools\b", template) is not None
        self.tags = tuple(filter(None, (*(self.reasoning_tags or ()), *self.answer_tags, self.opener, *self.call_tags)))
        #: The tags, and those parts of them that may be tokens. A special one is kept in the reply's text.
        self.markers = frozenset((*self.tags, *re.findall(r"<[^<>]+>", "".join(self.tags))))

    # The prompt

    def fitted(self, message: Message) -> Message:
        """A message of the history, as the template needs it."""
        return message

    def arranged(self, messages: list[Message]) -> list[Message]:
        """The first form to try."""
        arranged: list[Message] = []
        for message, results in with_results(messages):
            arranged += calls_as_answered(message, results), *results
        return list(map(self.fitted, arranged))

    def rearranged(self, messages: list[Message]) -> list[Message]:
        """The last form to try, if the template shows no other whole."""
        return messages

    def written(self, calls: list[tuple[str, str]]) -> str:
        """Earlier calls, by name and JSON arguments, for a template that would leave them out."""
        return "\n".join(starmap(json_calls.written, calls))

    def stage_after(self, prompt: str, continued: Mapping[str, Any] | None) -> Stage:
        """`continued` is the message that the reply goes on with, if there is one."""
        if self.reasoning_tags is None:
            return "answer"
        opener, closer = self.reasoning_tags
        if continued is not None:
            after_last_closer = str(continued.get("content")).rpartition(closer)[2]
            return "reasoning" if opener in after_last_closer else "answer"
        end = prompt.rstrip()
        if end.endswith(opener):
            return "reasoning"
        return "answer" if end.endswith(closer) else "opening"

    # Reading the reply

    def call_id(self) -> str:
        return f"call_{secrets.token_hex(12)}"

    def read(self, reply: ReplyReader) -> Steps[None]:
        if self.reasoning_tags is not None:
            yield from self._read_reasoning(reply, *self.reasoning_tags)
        form = reply.form
        if form.held and self.answer_tags and (yield from reply.text.take(self.answer_tags[0])):
            reply.tag()
        elif form.tools and (form.held or not self.opener):
            yield from reply.attempt(self._read_opened_calls)
        openers = (self.opener, *self.other_openers) if form.tools and self.opener else ()
        markers = (*self.answer_tags, *openers)
        if form.held and not reply.calls:  # A value may spell anything.
            markers = ()
        while marker := (yield from reply.text.before(markers, reply.content)):
            if marker in openers:
                yield from reply.attempt(self._read_opened_calls)
            else:
                reply.text.advance(len(marker))
                reply.tag()

    def read_calls(self, reply: ReplyReader) -> Steps[None]:
        """What follows the opener, up to the end of its markup. Raises `NotACall` if it is none."""
        yield from json_calls.read_call(reply, bare=True)

    def _read_reasoning(self, reply: ReplyReader, opener: str, closer: str) -> Steps[None]:
        text = reply.text
        if reply.stage == "opening":
            text.record()
            yield from text.span(NEWLINE_RUN)
            opened = yield from text.take(opener)
            newlines = text.recorded()
            if opened:
                reply.tag()
                reply.enter("reasoning")
            else:
                reply.content(newlines)
        if reply.stage == "reasoning" and (yield from text.until((closer,), reply.reasoning)):
            reply.tag()
            reply.enter("answer")
            yield from text.span(NEWLINE_RUN)

    def _read_opened_calls(self, reply: ReplyReader) -> Steps[None]:
        if self.opener:
            if not (yield from reply.text.take(self.opener, *self.other_openers)):
                return
            reply.hold_call()
        yield from self.read_calls(reply)

    # Holding the reply to a grammar

    def opener_rule(self, rules: Rules) -> str:
        """What comes before the place where reading calls `hold_call`."""
        return rules.markup(self.opener) if self.opener else json_calls.BARE_OPENER

    def call_rule(self, rules: Rules, form: ReplyForm) -> str:
        """What comes after it."""
        return json_calls.bare_call_rule(rules, form, "arguments")

    def answer_rule(self, rules: Rules) -> str:
        """What comes before an answer."""
        return f"({rules.markup(self.answer_tags[0])} {NEWLINES})?" if self.answer_tags else ""


def format_of(template: object) -> Format:
    """The registered format with the most signs, of those whose signs the template holds. A plugin's wins a tie."""
    source = "\n".join(map(str, template.values())) if isinstance(template, Mapping) else str(template or "")
    kinds: list[Any] = list(FORMATS.values())
    fitting = [kind for kind in kinds if all(sign in source for sign in kind.signs)]
    chosen: type[Format] = max(fitting, key=lambda kind: (len(kind.signs), not is_built_in(kind)), default=Format)
    return chosen(source)
