"""What a multimodal model's processor must do."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, cast

from model_executor.core.errors import RequestError
from model_executor.core.prompt import ModelInputs, Prompt, Span
from model_executor.media.settings import checked_settings, read_settings

if TYPE_CHECKING:
    from PIL.Image import Image
    from transformers import PreTrainedTokenizerBase


@dataclass(eq=False, repr=False)
class Processor(ABC):
    """Turns a prompt into token ids, media spans, token types and positions. It holds no per-request state."""

    folder: Path
    config: Mapping[str, Any]  # config.json, in transformers' current spelling
    tokenizer: PreTrainedTokenizerBase | None
    max_pixels: int | None  # None takes the checkpoint's
    #: The chat template for checkpoints that ship none.
    chat_template: ClassVar[str | None] = None
    #: The runner's limit on a request's length. Media past it need not be read.
    max_tokens: float = field(default=math.inf, init=False)
    #: A file of its settings that a cached hub model may have, but lacks. Pictures are then refused.
    unavailable: str | None = field(default=None, init=False)

    def __post_init__(self) -> None:  # noqa: B027  It is optional.
        """Read the checkpoint's settings."""

    def read_settings(self, kind: str) -> dict[str, Any]:
        """The checkpoint's preprocessing settings for "image" or "video", from whichever file holds them."""
        return read_settings(self.folder, kind) | checked_settings(self.folder, kind)

    @staticmethod
    def read_image(source: object) -> Image:
        """One of a prompt's `images`, upright and in RGB. A damaged or huge one raises `RequestError`."""
        from model_executor.media.images import read_image  # only now, since it imports Pillow

        return read_image(source)

    def read_token_ids(self, prompt: Prompt, add_special_tokens: bool) -> Sequence[int]:
        """The prompt's own, or its text's."""
        if prompt.text is None:
            return cast(Sequence[int], prompt.token_ids)
        if self.tokenizer is None:
            raise RequestError(f"{self.folder} has no tokenizer, so prompts must be token ids.")
        return self.tokenizer.encode(prompt.text, add_special_tokens=add_special_tokens)

    def require_settings(self, prompt: Prompt) -> None:
        given = [media for media in (prompt.images, prompt.videos) if media is not None]
        if self.unavailable and any(not isinstance(media, list | tuple) or media for media in given):
            raise RequestError(
                f"The hub cannot be reached, and the cache has no {self.unavailable}, which may say how this model "
                "reads pictures. Start it once with the hub in reach."
            )

    def placeholders(self) -> Mapping[str, int]:
        """The spellings that stand for media or mark them, with their ids. In a user's message they are text."""
        return {}

    @abstractmethod
    def prepare(self, prompt: Prompt, *, add_special_tokens: bool) -> ModelInputs:
        """Lay out `prompt`, which has either text or a list of valid token ids, and may have no media.

        Its `embeds` and `token_type_ids` are applied by the caller. Bad input raises `RequestError`.
        """

    @abstractmethod
    def largest_media(self, max_tokens: int) -> Span:
        """For warm-up: a span that takes as much memory to encode as any in a prompt of `max_tokens`."""

    def longest_whole_span(self) -> int:
        """The most rows of a span that is `whole`. A step's budget is raised to hold them."""
        return 0

    def longest_span(self, max_tokens: int) -> int:
        """The most rows that one span can have. They stay on the device until its last chunk has run."""
        span = self.largest_media(max_tokens)
        return span.end - span.start
