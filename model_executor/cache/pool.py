"""The units of one kind of cache: who holds them, and which content the idle ones still have."""

from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Iterable, Sequence


class Pool(ABC):
    """A unit is held, or idle and findable by its content's key, or empty. Unit 0 is never given out."""

    def __init__(self, units: int) -> None:
        self.holders = [0] * units
        #: Those that a pass is still writing, each with whatever stands for that pass.
        self.unverified: dict[int, object] = {}
        self._unit_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @abstractmethod
    def slabs_needed(self, count: int) -> int:
        """The free slabs that `allocate(count)` cannot do without."""

    @abstractmethod
    def allocate(self, count: int, reserved: int = 0) -> list[int]:
        """Leaves `reserved` free slabs to other kinds. The least recently used content makes way."""

    @abstractmethod
    def hold(self, units: Iterable[int]) -> None: ...

    @abstractmethod
    def release(self, units: Sequence[int]) -> None:
        """The last are evicted first, since a sequence's tail is useless without its head."""

    @abstractmethod
    def forget(self, units: Iterable[int]) -> None:
        """Nobody finds these any more."""

    def forget_all(self) -> None:
        self.forget(list(self._key_of))

    def find(self, key: bytes) -> int | None:
        return self._unit_of.get(key)

    def publish(self, units: Iterable[int], keys: Iterable[bytes], writer: object = None) -> list[int]:
        """Let later requests find these units, and return those that are new. With a `writer`, `settle` must follow."""
        published = []
        for unit, key in zip(units, keys, strict=True):
            if unit and key not in self._unit_of and unit not in self._key_of:
                self._unit_of[key] = unit
                self._key_of[unit] = key
                published.append(unit)
        if writer is not None:
            self.unverified.update(dict.fromkeys(published, writer))
        return published

    def settle(self, units: Iterable[int], writer: object, *, sound: bool) -> None:
        """The writer's pass has ended. Meanwhile, a unit may have been evicted and given to another."""
        own = [unit for unit in units if self.unverified.get(unit) is writer]
        for unit in own:
            del self.unverified[unit]
        if not sound:
            self.forget(own)

    def _drop_key(self, unit: int) -> None:
        del self._unit_of[self._key_of.pop(unit)]
        self.unverified.pop(unit, None)


class LonePool(Pool):
    """For the only kind of cache that a model has, so that a slab is a unit."""

    def __init__(self, total: int) -> None:
        super().__init__(total + 1)
        self.total = total
        self._empty = list(range(total, 0, -1))
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first

    @property
    def free(self) -> int:
        return len(self._empty) + len(self._idle)

    def slabs_needed(self, count: int) -> int:
        return count

    def allocate(self, count: int, reserved: int = 0) -> list[int]:
        assert count <= self.free
        units = [self._empty.pop() for _ in range(min(count, len(self._empty)))]
        for _ in range(count - len(units)):
            unit, _ = self._idle.popitem(last=False)
            self._drop_key(unit)
            units.append(unit)
        for unit in units:
            self.holders[unit] = 1
        return units

    def hold(self, units: Iterable[int]) -> None:
        for unit in units:
            self.holders[unit] += 1
            self._idle.pop(unit, None)

    def release(self, units: Sequence[int]) -> None:
        for unit in reversed(units):
            assert self.holders[unit] > 0
            self.holders[unit] -= 1
            if self.holders[unit] > 0:
                continue
            if unit in self._key_of:
                self._idle[unit] = None
            else:
                self._empty.append(unit)

    def forget(self, units: Iterable[int]) -> None:
        for unit in units:
            if unit in self._key_of:
                self._drop_key(unit)
            if unit in self._idle:
                del self._idle[unit]
                self._empty.append(unit)
