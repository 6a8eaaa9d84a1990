"""Lines that come through a pipe, at the pace of whoever writes them."""

import threading
from collections.abc import Iterator
from queue import Queue
from typing import Generic, Self, TypeVar

T = TypeVar("T")

_AHEAD = 64


class Arrivals(Generic[T]):
    """Reads on a thread, so that its reader can do other work while nothing is `ready`."""

    def __init__(self, items: Iterator[T]) -> None:
        self._queue: Queue[T | Exception] = Queue(_AHEAD)
        threading.Thread(target=self._read, args=(items,), name="model-executor-input", daemon=True).start()

    def ready(self) -> bool:
        return not self._queue.empty()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        item = self._queue.get()
        if isinstance(item, Exception):
            self._queue.put(item)  # for the next call
            raise item
        return item

    def _read(self, items: Iterator[T]) -> None:
        try:
            while True:
                self._queue.put(next(items))
        except Exception as end:  # StopIteration too
            self._queue.put(end)
