"""The log that `--log-level` turns on."""

import logging
import select
import sys

LEVELS = ("debug", "info", "warning", "error", "critical")


def start_log(level: str) -> None:
    """Other libraries log only their warnings, since their notes may hold a caller's URLs."""
    line, date = "%(asctime)s %(levelname)s %(message)s", "%Y-%m-%dT%H:%M:%S%z"
    logging.basicConfig(format=line, datefmt=date, handlers=[_NeverWaiting()])
    logging.getLogger("model_executor").setLevel(level.upper())


class _NeverWaiting(logging.StreamHandler):
    """A pipe that nobody reads must not stop the server. While it is full, lines are dropped and counted."""

    dropped = 0

    def emit(self, record: logging.LogRecord) -> None:
        if sys.platform != "win32" and not select.select([], [self.stream], [], 0)[1]:
            self.dropped += 1
            return
        if self.dropped:
            note = f"{self.dropped} lines were dropped, because standard error was not being read."
            super().emit(logging.makeLogRecord({"levelname": "WARNING", "msg": note}))
            self.dropped = 0
        super().emit(record)
