"""From OpenAI-style messages to a prompt, through the checkpoint's chat template."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from model_executor.engine.text import Tokenizer
from model_executor.processors.base import Processor
from model_executor.processors.messages import split_media
from model_executor.types.errors import RequestError
from model_executor.types.prompt import Prompt


def has_chat_template(tokenizer: Tokenizer | None, processor: Processor | None) -> bool:
    return tokenizer is not None and bool(tokenizer.chat_template or (processor and processor.chat_template))


def chat_prompt(
    conversation: object,
    tokenizer: Tokenizer | None,
    processor: Processor | None,
    template_arguments: Mapping[str, Any],
) -> Prompt:
    """The template writes the special tokens itself, so the tokenizer must add none."""
    messages, images, videos = split_media(conversation)
    if tokenizer is None or not has_chat_template(tokenizer, processor):
        raise RequestError("The checkpoint has no chat template. Use generate or stream with a plain prompt.")
    if not isinstance(template_arguments, Mapping):
        raise RequestError(f"chat_template_kwargs must be a dict, not {type(template_arguments).__name__}.")
    if processor is None and (images or videos):
        raise RequestError("The messages hold an image or a video, but this model takes only text.")
    # Templates of text models expect strings, and those of vision models lists of parts.
    for message in messages:
        content = message.get("content")
        if processor is None and isinstance(content, list):
            message["content"] = "\n".join(part["text"] for part in content)
        elif processor is not None and isinstance(content, str):
            message["content"] = [{"type": "text", "text": content}]
    template = processor.chat_template if processor and not tokenizer.chat_template else None
    arguments: dict[str, Any] = {"add_generation_prompt": True, "chat_template": template, **template_arguments}
    try:
        text = tokenizer.apply_chat_template(messages, tokenize=False, **arguments)
    except Exception as error:  # A template is a program, and fails in any way it likes.
        raise RequestError(f"The chat template refused the messages: {error}") from error
    return Prompt(text=str(text), images=images or None, videos=videos or None)
