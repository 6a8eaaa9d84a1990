"""Turns a conversation into a prompt. Python, the command line and the server all come through here."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from jinja2 import TemplateSyntaxError

from model_executor.core.errors import ConfigError, RequestError
from model_executor.core.params import EFFORTS
from model_executor.core.prompt import Prompt
from model_executor.core.values import brief, first_line
from model_executor.media.messages import split_media
from model_executor.media.processor import Processor
from model_executor.media.settings import read_chat_template
from model_executor.requests import history
from model_executor.requests.conversation import Conversation
from model_executor.requests.formats import Format, format_of
from model_executor.requests.history import Message
from model_executor.requests.special_tokens import SpecialTokens, reveal
from model_executor.requests.text import Tokenizer
from model_executor.requests.tool_faults import tool_fault
from model_executor.requests.tools import completed
from model_executor.requests.trial import Trial, untagged

Variables = Mapping[str, Any]

logger = logging.getLogger(__name__)

_EMPTY_TEMPLATE = (
    "The checkpoint's chat_template.jinja is empty, so the model cannot chat. "
    "Copy the file from the model that it was trained from, or set chat_template."
)
_KEEP_SPECIAL_TOKENS = ("system", "assistant")
_STRUCTURE = {("role", "user"), ("role", "tool"), ("type", "text"), ("type", "image"), ("type", "video")}
_GREETING = [{"role": "user", "content": "Hello"}]


@dataclass(frozen=True, eq=False)
class ChatPrompt(Prompt):
    """A rendered conversation. More may be appended to its text."""

    typed: tuple[int, ...] = ()  # A special token that holds one of these positions of `text` is a user's plain text.


class Chat:
    def __init__(
        self,
        tokenizer: Tokenizer | None,
        processor: Processor | None,
        check_text: Callable[[str], None],
        *,
        allow_special_tokens: bool,
        template: str | None = None,
    ) -> None:
        """`check_text` refuses a rendered text that must not reach the tokenizer. `template` is the setting."""
        self._tokenizer = tokenizer
        self._processor = processor
        self._check_text = check_text
        self._allow_special_tokens = allow_special_tokens
        self._chosen_template = template or (None if processor is None else read_chat_template(processor.folder))

    @property
    def template(self) -> Any:
        """The setting, the checkpoint's for its processor, the tokenizer's, or the processor's own. Or None."""
        if self._tokenizer is None:
            return None
        built_in = None if self._processor is None else self._processor.chat_template
        return self._chosen_template or self._tokenizer.chat_template or built_in

    @cached_property
    def format(self) -> Format:
        return format_of(self.template)

    def render(self, conversation: Conversation) -> ChatPrompt:
        """The template's text, and the media as the messages name them."""
        messages, images, videos = split_media(conversation.messages)
        if not self._chosen_template and _is_empty(self._tokenizer):
            raise RequestError(_EMPTY_TEMPLATE)
        if self.template is None:
            raise RequestError("The checkpoint has no chat template. Set chat_template, or use a plain prompt.")
        if self._processor is None and (images or videos):
            raise RequestError("The messages hold an image or a video, but this model takes only text.")
        messages = [history.checked(message, f"messages[{index}]") for index, message in enumerate(messages)]
        if conversation.continues and "tool_calls" in messages[-1]:
            raise RequestError("continue_final_message cannot go on with a message that has tool_calls.")
        variables = self._variables(conversation)
        messages = self.format.arranged(messages)
        try:
            messages = self._fitted(messages, variables)
        except RequestError as error:
            self._blame_tools(conversation, error)
            raise
        text = self._apply(messages, variables)
        self._check_text(text)
        self._require_media(text, messages, variables)
        typed: tuple[int, ...] = ()
        if not self._allow_special_tokens:
            text, typed = self._locate_typed(text, messages, variables)
        return ChatPrompt(text=text, images=images or None, videos=videos or None, typed=typed)

    def encode(self, prompt: ChatPrompt, *, add_special_tokens: bool) -> list[int]:
        """For a prompt with `typed` positions. Any other is encoded as a raw text is."""
        assert prompt.text is not None
        return self._special.encode(prompt.text, prompt.typed, add_special_tokens=add_special_tokens)

    @cached_property
    def _special(self) -> SpecialTokens:
        assert self._tokenizer is not None
        return SpecialTokens(self._tokenizer, {} if self._processor is None else self._processor.placeholders())

    def _apply(self, messages: list[Message], variables: Variables) -> str:
        assert self._tokenizer is not None
        # Of several that are the tokenizer's, it chooses one itself.
        template = None if self.template is self._tokenizer.chat_template else self.template
        arguments: dict[str, Any] = {"add_generation_prompt": True, "chat_template": template, **variables}
        try:
            return str(self._tokenizer.apply_chat_template(messages, tokenize=False, **arguments))
        except Exception as error:  # A template fails in any way it likes.
            raise RequestError(f"The chat template refused the messages: {untagged(str(error))}") from error

    def _variables(self, conversation: Conversation) -> Variables:
        """`chat_template_kwargs` wins over what the effort implies."""
        variables: dict[str, Any] = {}
        if (effort := conversation.reasoning_effort) is not None:
            variables = _effort_variables(effort, self._efforts)
        variables |= conversation.chat_template_kwargs or {}
        if tools := conversation.tool_use.offered:
            whole = list(map(completed, tools))
            variables["tools"] = tools if whole == tools or self._takes({"tools": tools}) else whole
        return variables | conversation.ending

    @cached_property
    def _efforts(self) -> list[str]:
        """Some templates refuse a level that their model has not learnt."""
        return [effort for effort in self.format.efforts if self._takes(_effort_variables(effort, [effort]))]

    def _takes(self, variables: Variables) -> bool:
        try:
            self._fitted(_GREETING, variables)
        except RequestError:
            return False
        return True

    def _blame_tools(self, conversation: Conversation, error: RequestError) -> None:
        tools = list(map(completed, conversation.tool_use.offered))
        variables = conversation.chat_template_kwargs or {}
        if fault := tool_fault(tools, lambda some: self._takes({**variables, "tools": some})):
            raise RequestError(f"The chat template cannot show {fault}. Change that, or set chat_template. {error}")

    def _fitted(self, messages: list[Message], variables: Variables) -> list[Message]:
        """The first form of the messages of which the template shows all. If there is none, the first one's error."""
        errors = []
        for form in self._forms(messages):
            try:
                return self._shown_whole(form, variables)
            except RequestError as error:
                errors.append(error)
        raise errors[0]

    def _forms(self, messages: list[Message]) -> Iterator[list[Message]]:
        """Templates of text models expect strings. A vision model's may need parts, or write a part unlike a string."""
        for form in history.forms(messages, self.format.rearranged):
            if self._processor is not None:
                yield form
                yield list(map(history.as_parts, form))
            yield list(map(history.as_string, form))

    def _shown_whole(self, messages: list[Message], variables: Variables) -> list[Message]:
        trial = Trial(messages)
        text = self._apply(trial.messages, variables)
        if trial.loses_all_calls(text):
            spelt_out = [history.with_calls_as_text(message, self.format.written) for message in messages]
            return self._shown_whole(spelt_out, variables)
        trial.check(text)
        return messages

    def _require_media(self, text: str, messages: list[Message], variables: Variables) -> None:
        """A template may show only users' media. It shows a part if the text changes without it."""
        places = {  # One stands for all of its role, but an opening message is often written apart.
            (message["role"], part["type"], index == 0): index
            for index, message in enumerate(messages)
            for part in history.as_parts(message)["content"]
            if message["role"] != "user" and part["type"] != "text"
        }
        for (role, kind, _), index in places.items():
            blanked = list(messages)
            blanked[index] = history.without_media(messages[index], kind)
            if self._apply(blanked, variables).split() == text.split():
                raise RequestError(
                    f"The chat template leaves out the {kind} in a message with the role {brief(role)}, so the model "
                    "would never see it. Put it in a user's message."
                )

    def _locate_typed(self, text: str, messages: list[Message], variables: Variables) -> tuple[str, tuple[int, ...]]:
        """The text and no positions, unless users' text has changed which special tokens it holds."""
        try:
            disguised = [each if each["role"] in _KEEP_SPECIAL_TOKENS else self._disguised(each) for each in messages]
        except RecursionError:
            raise RequestError("A message is nested too deeply.") from None
        if disguised == messages:
            return text, ()
        trusted = self._apply(disguised, variables)
        revealed, typed = reveal(trusted)
        if revealed == text:
            is_ordinary = not self._special.any_typed(text, typed)
        else:  # The template has looked for a tag in users' text, and missed it in the disguise.
            is_ordinary = self._special.ids_in(text) == self._special.ids_in(trusted)
        return (text, ()) if is_ordinary else (revealed, typed)

    def _disguised(self, value: Any, key: object = None) -> Any:
        if isinstance(value, Mapping):
            return {name: self._disguised(each, name) for name, each in value.items()}
        if isinstance(value, list | tuple):
            return [self._disguised(each) for each in value]
        return self._special.disguise(value) if isinstance(value, str) and (key, value) not in _STRUCTURE else value


def _effort_variables(effort: str, known: list[str]) -> dict[str, Any]:
    """With the nearest known level, or the higher of two. To reason little is still to reason."""
    thinks = effort != "none"
    levels = [level for level in reversed(known) if level != "none" or not thinks]
    nearest = min(levels, key=lambda level: abs(EFFORTS.index(level) - EFFORTS.index(effort)), default=effort)
    return {"reasoning_effort": nearest, "enable_thinking": thinks, "thinking": thinks}


def _is_empty(tokenizer: Tokenizer | None) -> bool:
    return tokenizer is not None and tokenizer.chat_template == ""


def check_template(template: str | None, tokenizer: Tokenizer | None) -> None:
    """Of the setting, so that a mistake in it does not wait for the first chat."""
    if template is None:
        if _is_empty(tokenizer):
            logger.warning(_EMPTY_TEMPLATE)
        return
    if tokenizer is None:
        raise ConfigError("chat_template needs a tokenizer, and the model's folder has none.")
    try:
        tokenizer.apply_chat_template([{"role": "user", "content": ""}], chat_template=template, tokenize=False)
    except TemplateSyntaxError as error:
        raise ConfigError(f"chat_template is not valid Jinja, at line {error.lineno}: {first_line(error)}") from None
    except Exception:  # It may want other messages than these.
        return
