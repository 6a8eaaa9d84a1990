"""Matches a prompt's placeholder tokens to its images and videos."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from model_executor.types.errors import RequestError
from model_executor.types.prompt import Prompt


def find_placeholders(prompt: Prompt, ids: NDArray[np.int64], token_id: int) -> NDArray[np.int64]:
    """Where `token_id` waits for media: not inside `embed_ranges`, whose rows the user brings."""
    places = np.flatnonzero(ids == token_id)
    for start, end in prompt.embed_ranges or ():
        places = places[(places < start) | (places >= end)]
    return places


def expanded_starts(places: NDArray[np.int64], lengths: Sequence[int]) -> list[int] | None:
    """Where each run starts, if the placeholders at `places` form unbroken runs of exactly these lengths."""
    if len(places) != sum(lengths):
        return None
    sizes = np.array(lengths, dtype=np.int64)
    ends = sizes.cumsum()
    starts = places[ends - sizes]
    return starts.tolist() if (places[ends - 1] - starts == sizes - 1).all() else None


def count_error(kind: str, placeholders: int, items: int, tokens: int, spelling: str) -> RequestError:
    expanded = f", or all {tokens} in unbroken runs" if tokens else ""
    return RequestError(
        f"The prompt has {placeholders} {kind} placeholder(s) but {items} {kind}(s). "
        f"Write one placeholder for each {kind} ({spelling}){expanded}."
    )


def check_embed_ranges(prompt: Prompt, first_expanded: int) -> None:
    """Expanding the placeholder at `first_expanded` moves every later token from under its range."""
    if any(end > first_expanded for _, end in prompt.embed_ranges or ()):
        raise RequestError("With embed_ranges after an image or video, give token_ids with its placeholders expanded.")
