"""How signals end a command, so that its drafts, locks and workers go with it."""

import logging
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

logger = logging.getLogger(__name__)

_STOPS = [number for number in signal.Signals if number.name in ("SIGTERM", "SIGHUP")]  # Windows has no SIGHUP.


@contextmanager
def exiting_on_signals() -> Iterator[None]:
    """SIGTERM and SIGHUP act as Ctrl-C does, but raise `SystemExit` with the status that a shell gives for them."""
    ctrl_c = signal.getsignal(signal.SIGINT)
    received: list[int] = []

    def stop(number: int, frame: FrameType | None) -> None:
        # Code that must not be left halfway stands in for SIGINT's handler, and calls `interrupt` at its end.
        received.append(number)
        handler = signal.getsignal(signal.SIGINT)
        assert callable(handler)
        handler(signal.SIGINT, frame)

    def interrupt(number: int, frame: FrameType | None) -> None:
        if received:
            raise SystemExit(128 + received[0])
        if callable(ctrl_c):
            ctrl_c(number, frame)

    with ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():
            restore.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, interrupt))
            for number in _STOPS:
                if signal.getsignal(number) is signal.SIG_DFL:  # Under nohup, SIGHUP stays ignored.
                    restore.callback(signal.signal, number, signal.signal(number, stop))
        yield


@contextmanager
def stopping_at_once() -> Iterator[None]:
    """For a server that has no calls to finish. While it serves, its own handlers stand in for these."""

    def stop(number: int, _: FrameType | None) -> None:
        try:
            logger.info("%s: shutting down at once.", signal.Signals(number).name)
        finally:
            os._exit(0)  # An exception would wait for the threads that download. The other ranks end with this one.

    with ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                restore.callback(signal.signal, number, signal.signal(number, stop))
        yield
