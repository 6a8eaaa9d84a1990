"""The names by which requests choose adapters."""

from __future__ import annotations

import threading
from dataclasses import dataclass, field
from weakref import WeakSet

from model_executor.core.errors import RequestError, suggest
from model_executor.core.request import Request
from model_executor.core.values import brief


@dataclass
class _Entry:
    slot: int
    digest: bytes  # of its files
    requests: WeakSet[Request] = field(default_factory=WeakSet)


class AdapterNames:
    """Any thread may call it. A request keeps the adapter that its name stood for at its admission."""

    def __init__(self) -> None:
        self._named: dict[str, _Entry] = {}
        self._removed: list[_Entry] = []
        self._lock = threading.Lock()

    def all(self) -> list[str]:
        with self._lock:
            return list(self._named)

    def add(self, name: str, slot: int, digest: bytes) -> None:
        with self._lock:
            self._named[name] = _Entry(slot, digest)

    def remove(self, name: str) -> None:
        with self._lock:
            self._removed.append(self._entry(name))
            del self._named[name]

    def bind(self, request: Request, name: str | None) -> None:
        """Its cached prefixes go by the adapter's content, so a name may be used again."""
        if name is None:
            return
        with self._lock:
            entry = self._entry(name)
            entry.requests.add(request)
        request.adapter = entry.slot
        request.salt += b"adapter" + entry.digest

    def take_idle(self) -> list[int]:
        """The slots of removed adapters whose last request has ended."""
        with self._lock:
            idle = [entry for entry in self._removed if all(request.finish_reason for request in entry.requests)]
            self._removed = [entry for entry in self._removed if entry not in idle]
        return [entry.slot for entry in idle]

    def _entry(self, name: str) -> _Entry:
        if not isinstance(name, str) or name not in self._named:
            hint = suggest(str(name), self._named) if self._named else "Name one in `adapters`, or call add_adapter."
            raise RequestError(f"There is no adapter {brief(name)}. {hint}")
        return self._named[name]
