"""A prompt as the user gives it, and as the model takes it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from model_executor.core.values import KnownKeywords

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from torch import Tensor


@dataclass(frozen=True, eq=False)
class Prompt(KnownKeywords):
    """One input to the model: `text`, `token_ids` or `embeds`, with any media it refers to."""

    text: str | None = None
    token_ids: Sequence[int] | Tensor | None = None
    images: Sequence[Any] | None = None  # PIL images, paths or bytes
    videos: Sequence[Any] | None = None  # each a list of frames, a path or bytes

    # A processor's ready tensors, under transformers' names, in place of `images` and `videos`.
    pixel_values: Tensor | None = None
    pixel_attention_mask: Tensor | None = None
    image_grid_thw: Tensor | None = None
    pixel_values_videos: Tensor | None = None
    video_grid_thw: Tensor | None = None

    embeds: Tensor | None = None  # [n, hidden]: the whole prompt, or the rows for `embed_ranges`
    embed_ranges: Sequence[tuple[int, int]] | None = None  # half-open ranges of `token_ids` to replace
    token_type_ids: Sequence[int] | Tensor | None = None  # 0 text, 1 image, 2 video (counts as 1)
    image_position_ids: Tensor | None = None  # goes with Gemma 4's `pixel_values`


@dataclass(eq=False)
class Span:
    """Positions [start, end) whose rows do not come from the embedding table.

    The rows are either given, or made by the model's `encode_media(**media)`. Whatever decides them must be
    in `rows` or `media`, because the prefix cache keys on their bytes.
    """

    start: int
    end: int
    rows: Tensor | None = None  # [end - start, hidden]
    media: Mapping[str, Tensor] | None = None  # host tensors of one image, tile or video
    whole: bool = False  # Its tokens see each other, so neither a chunk nor a prefix hit may end among them.


@dataclass(eq=False)
class ModelInputs:
    """A checked, tokenised prompt."""

    token_ids: list[int]
    spans: list[Span] = field(default_factory=list)  # in order, not overlapping
    token_types: NDArray[np.int32] | None = None  # [tokens] of 0 or 1; None means all 0
    positions: NDArray[np.int32] | None = None  # [axes, tokens], as in `Batch`; None means 0, 1, 2, ...

    def last_cut(self, position: int) -> int:
        """The last position, up to this one, at which a pass may end."""
        return next((span.start for span in self.spans if span.whole and span.start < position < span.end), position)
