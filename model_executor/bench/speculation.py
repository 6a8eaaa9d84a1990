"""What drafts cost and gain."""

from collections.abc import Callable
from typing import Any

from model_executor.core.results import Result


class DraftTally:
    """Counts the drafts of a workload's last run."""

    def __init__(self, generate: Callable[..., list[Result]]) -> None:
        self._generate = generate
        self._results: list[Result] = []

    def generate(self, *requests: Any) -> None:
        self._results = self._generate(*requests)

    def row(self) -> dict[str, int]:
        names = "drafted_tokens", "accepted_tokens"
        return {name: sum(getattr(result, name) for result in self._results) for name in names}
