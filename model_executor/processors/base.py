"""What a multimodal model's processor must do."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from model_executor.types.prompt import ModelInputs, Prompt, Span

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class Processor(ABC):
    """Turns a prompt into token ids, media spans, token types and positions. It holds no per-request state."""

    #: The chat template for checkpoints that ship none.
    chat_template: str | None = None

    def __init__(
        self,
        folder: Path,
        config: Mapping[str, Any],
        tokenizer: PreTrainedTokenizerBase | None,
        max_pixels: int | None,
    ) -> None:
        """`config` is config.json in transformers' current spelling; `max_pixels=None` takes the checkpoint's."""
        self.folder, self.config, self.tokenizer, self.max_pixels = folder, config, tokenizer, max_pixels

    @abstractmethod
    def prepare(self, prompt: Prompt, *, add_special_tokens: bool) -> ModelInputs:
        """Lay out `prompt`, which has either text or a list of valid token ids, and may have no media.

        Its `embeds` and `token_type_ids` are applied by the caller. Bad input raises `RequestError`.
        """

    @abstractmethod
    def largest_media(self, max_tokens: int) -> Span:
        """For warm-up: a span that takes as much memory to encode as any in a prompt of `max_tokens`."""

    def longest_span(self, max_tokens: int) -> int:
        """The most rows that one span can have. They stay on the device until its last chunk has run."""
        span = self.largest_media(max_tokens)
        return span.end - span.start
