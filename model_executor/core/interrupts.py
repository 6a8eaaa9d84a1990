"""Python raises KeyboardInterrupt between any two lines, also between taking a page and noting who holds it."""

from __future__ import annotations

# `signal` itself turns each value into an enum, which costs a short step a tenth of its time on the host.
import _signal as signal  # type: ignore[import-not-found]
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any


class HeldInterrupt:
    """Keeps Ctrl-C until the block ends. A second one goes through at once, so that a hung callback can be left."""

    def __init__(self) -> None:
        self._handler: Any = None
        self._pending = self._allowed = False

    def __enter__(self) -> HeldInterrupt:
        # Only the main thread is ever interrupted, and only through a handler that is written in Python.
        if threading.current_thread() is threading.main_thread() and callable(found := signal.getsignal(signal.SIGINT)):
            self._handler = found
            signal.signal(signal.SIGINT, self._receive)
        return self

    def __exit__(self, *_: object) -> None:
        if self._handler is not None:
            signal.signal(signal.SIGINT, self._handler)
            self._deliver()

    @contextmanager
    def allowed(self) -> Iterator[None]:
        """For long work that can be given up at any point."""
        try:
            self._allowed = True
            self._deliver()
            yield
        finally:
            self._allowed = False

    def _receive(self, _: int, frame: FrameType | None) -> None:
        urgent, self._pending = self._pending or self._allowed, True
        if urgent:
            self._deliver(frame)

    def _deliver(self, frame: FrameType | None = None) -> None:
        if self._pending:
            self._pending = False
            self._handler(signal.SIGINT, frame)
