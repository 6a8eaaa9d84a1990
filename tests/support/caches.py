"""Checks on a runner's cache, and a stand-in for CUDA graphs."""

from collections import Counter

from model_executor.core.batch import StepShape


def audit(scheduler, sessions=()):
    """Each unit's holders are the sequences that list it, and a slab is free unless one of them has a unit there."""
    cache, slabs = scheduler.cache, {}
    sequences = [*scheduler.running, *(session._sequence for session in sessions)]
    for index, (kind, pool) in enumerate(zip(cache.kinds, cache.pools, strict=True)):
        held = Counter(unit for sequence in sequences for unit in sequence.tables[index] if unit)
        assert {unit: count for unit, count in enumerate(pool.holders) if count} == held
        for unit in held:
            first, last = (
                (unit * kind.unit_bytes + byte) // cache.layout.slab_width for byte in (0, kind.unit_bytes - 1)
            )
            assert 0 < first == last <= cache.total and slabs.setdefault(first, index) == index
    assert cache.free == cache.total - len(slabs)
    assert not any(request.tables for request in scheduler.waiting)


def held_bytes(runner):
    cache = runner._parts.engine.cache
    return (cache.total - cache.free) * cache.layout.slab_bytes


class Replaying:
    """Pads steps as graphs do, on any device. Like a capture, it runs the step twice, and later the same call again."""

    def __init__(self):
        self.captured = {}

    def capture(self, shape, run):
        run()
        run()
        self.captured[shape] = run

    def drop(self, keys):
        for key in keys:
            del self.captured[key]

    def replay(self, shape):
        return self.captured[shape]()


def with_graphs(runner):
    """A GPU has real ones. Returns the shapes that have been captured, as they grow."""
    worker = runner._parts.engine.worker
    if worker.graphs is None:
        worker.use_graphs(Replaying())
    return worker.graphs.captured


def step_shapes(captured):
    """Of the forward passes, without the graphs that follow them."""
    return [key for key in captured if isinstance(key, StepShape)]
