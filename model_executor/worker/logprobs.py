"""The model's own log-probabilities, before temperature and penalties."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from model_executor.core.results import Logprobs
from model_executor.kernels.logprobs import ranked_logprobs
from model_executor.worker.transfer import download

#: Work on float32 copies of whole rows is done this many rows at a time, which bounds its memory.
ROWS_AT_ONCE = 64


class LogprobRows:
    """For each row of logits, its token and the top few. They are on their way to the host until a fence is passed."""

    def __init__(self, logits: Tensor, tokens: Tensor, counts: Sequence[int]) -> None:
        logprobs, top, top_values = ranked_logprobs(logits, max(counts))
        tokens = tokens.clamp(min=0).long()[:, None]
        self._counts = counts
        self._columns = [download(part) for part in (tokens, logprobs.gather(1, tokens), top, top_values)]

    def read(self) -> list[Logprobs]:
        rows = zip(self._counts, *(column.tolist() for column in self._columns), strict=True)
        return [
            dict(zip(token + top[:count], own + values[:count], strict=True)) for count, token, own, top, values in rows
        ]
