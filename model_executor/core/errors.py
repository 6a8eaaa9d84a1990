"""Everything a user can get wrong raises one of these, naming the cause and, where there is one, the fix."""

import difflib
import re
from collections.abc import Callable, Iterable
from typing import TypeVar

T = TypeVar("T")

# Control characters but for tab and newline, the marks that reorder a line, and what UTF-8 cannot hold.
_NOT_TEXT = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class ModelExecutorError(Exception):
    """Base of all errors that the user can mend. A message may quote anything: it is made `printable` here."""

    def __str__(self) -> str:
        return printable(super().__str__())


class ConfigError(ModelExecutorError):
    """A setting is unknown, malformed, or cannot work on this machine."""


class CheckpointError(ModelExecutorError):
    """A model's files are missing or damaged, or ask for something that is not implemented."""


class RequestError(ModelExecutorError):
    """A prompt or its parameters cannot be served. The runner stays usable."""


class TooLongError(RequestError):
    """A prompt has more tokens than a request may."""


class FieldError(RequestError):
    """One field of a request is wrong. The message begins with its name."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(field, problem)
        self.field = field

    def __str__(self) -> str:
        return printable(" ".join(self.args))


class PromptError(RequestError):
    """`problem` is what is wrong with the prompt at `index` of a call's `count`."""

    def __init__(self, problem: str, index: int, count: int) -> None:
        super().__init__(problem, index, count)
        self.problem, self.index, self.count = problem, index, count

    def __str__(self) -> str:
        return printable(self.problem if self.count == 1 else f"Prompt {self.index}: {self.problem}")


class CacheFullError(RequestError):
    """The KV cache has no room for a session's step. The session is as it was."""


class UnavailableError(RequestError):
    """The runner is asleep, or an update of its weights has failed midway. The request may be sent again later."""


class RankError(ModelExecutorError):
    """One of the processes of a split model failed, died or hangs. All are stopped, and the runner with them."""


def admit_each(count: int, admit: Callable[[int], T]) -> list[T]:
    """An error says which of several prompts it is about."""
    admitted: list[T] = []
    try:
        for index in range(count):
            admitted.append(admit(index))
    except UnavailableError:  # It is about none of them.
        raise
    except RequestError as error:
        raise PromptError(str(error), len(admitted), count) from error
    return admitted


def printable(text: str) -> str:
    """The text, with what a terminal would obey spelt out as in a Python string."""
    return _NOT_TEXT.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def suggest(name: object, known: Iterable[str]) -> str:
    """The sentence that follows "unknown name": the nearest known one, or else all of them."""
    names = sorted(known)
    nearest = difflib.get_close_matches(str(name)[:200], names, n=1)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(names)}."
