"""CUDA graphs of the model: for steps of one row a sequence, for short or full steps, and for steps of drafts."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Hashable, Iterable
from functools import cache
from threading import Lock
from typing import Any

import torch

from model_executor.core.batch import StepShape
from model_executor.worker.shared_prefix import MIN_SHARERS

_one_capture = Lock()  # at a time in a process, as torch requires
_MIXED_ROWS = (16, 32, 48, 64, 96, 128, 160, 192, 256, 320, 384, 448, 512, 640, 768, 1024, 1280, 1536, 2048)
# With more rows times weights in a layer, the device takes longer over the layer than the host does to launch it.
_HOST_BOUND_WORK = 2**36
_FULL_STEP_WORK = 2**37  # A full step has no padding, so its graph pays even where only a slow host falls behind.
_ALWAYS_GRAPHED_ROWS = 256
_VERIFIED_SEQUENCES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192)


@cache
def capture_stream(device: torch.device) -> torch.cuda.Stream:
    """torch's own lies on whichever card captured first."""
    return torch.cuda.Stream(device)


class GraphShapes:
    """The shapes that have a graph. A step is padded to the next one."""

    def __init__(self, max_sequences: int, max_tokens: int, layer_weights: int, media: StepShape, shares: bool) -> None:
        """`media` has the flags of a step that holds an image, and `shares` says if a step can have a shared prefix."""
        self._max_sequences = max_sequences
        self._media = {"typed": media.typed, "injected": media.injected}
        # A padding row still wakes experts whose weights must be read, so small sizes are close together.
        steps = (*range(1, 9), 12, *range(16, 128, 8), *range(128, max_sequences, 16))
        self._decoding = _up_to(max_sequences, steps)
        coarse = (*range(8, 64, 8), *range(64, max_sequences, 32))
        self._sharing = _up_to(max_sequences, coarse) if shares and max_sequences >= MIN_SHARERS else []
        most = min(max(_HOST_BOUND_WORK // max(layer_weights, 1), _ALWAYS_GRAPHED_ROWS), _MIXED_ROWS[-1])
        self._mixed = sorted({min(size, max_tokens) for size in _MIXED_ROWS if size <= most})
        gains = self._mixed[-1] < max_tokens <= _FULL_STEP_WORK // max(layer_weights, 1)
        self._full = [max_tokens] if gains else []
        self.most_rows = max(self._decoding[-1], self._mixed[-1], *self._full)
        self._verifying: dict[int, list[int]] = {}

    @property
    def has_full_step(self) -> bool:
        """Beyond the short ones."""
        return bool(self._full)

    def add_width(self, width: int, most_sequences: int) -> None:
        """For steps that verify drafts."""
        self._verifying[width] = _up_to(most_sequences, _VERIFIED_SEQUENCES)
        self.most_rows = max(self.most_rows, width * most_sequences)

    def all(self) -> list[StepShape]:
        """The largest first, so that the others fit in its memory."""
        shapes = [StepShape(rows, rows, rows) for rows in self._decoding]
        shapes += [StepShape(rows, rows, rows, shared=True) for rows in self._sharing]
        for media in {False, any(self._media.values())}:
            shapes += [self._mixed_shape(rows, media) for rows in self._mixed + self._full]
        for width, counts in self._verifying.items():
            shapes += [_verifying_shape(count, width) for count in counts]
        return sorted(shapes, key=lambda shape: -shape.rows)

    def padded(self, shape: StepShape) -> StepShape | None:
        """None for a step that is too large to gain from a graph."""
        if shape.width > 1:
            counts = self._verifying[shape.width]
            return _verifying_shape(counts[bisect_left(counts, shape.sequences)], shape.width)
        media = shape.typed or shape.injected
        if shape.decodes == shape.rows and not media:
            sizes = self._sharing if shape.shared else self._decoding
            rows = sizes[bisect_left(sizes, shape.rows)]
            return StepShape(rows, rows, rows, shared=shape.shared)
        if shape.rows > self._mixed[-1]:
            return self._mixed_shape(shape.rows, media) if shape.rows in self._full else None
        return self._mixed_shape(self._mixed[bisect_left(self._mixed, shape.rows)], media)

    def _mixed_shape(self, rows: int, media: bool) -> StepShape:
        """One more sequence takes the rows of padding."""
        return StepShape(rows, min(rows, self._max_sequences) + 1, None, **(self._media if media else {}))


def _verifying_shape(sequences: int, width: int) -> StepShape:
    return StepShape(sequences * width, sequences, 0, width=width)


def _up_to(most: int, sizes: Iterable[int]) -> list[int]:
    return [*(size for size in sizes if size < most), most]


class Graphs:
    """A pass of the model has its shape as its key."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.captured: dict[Hashable, tuple[torch.cuda.CUDAGraph, Any]] = {}
        self._pool = torch.cuda.graph_pool_handle()

    def capture(self, key: Hashable, run: Callable[[], Any]) -> None:
        """`run` is called twice, so its inputs must be all padding."""
        run()  # Kernels cannot be loaded during a capture.
        graph, stream = torch.cuda.CUDAGraph(), capture_stream(self._device)
        with _one_capture, torch.cuda.graph(graph, self._pool, stream, capture_error_mode="thread_local"):
            outputs = run()
        self.captured[key] = graph, outputs

    def drop(self, keys: Iterable[Hashable]) -> None:
        torch.cuda.synchronize(self._device)
        for key in keys:
            del self.captured[key]
        if not self.captured:  # torch takes no further graph into a pool that has lost its last one.
            self._pool = torch.cuda.graph_pool_handle()

    def replay(self, key: Hashable) -> Any:
        graph, outputs = self.captured[key]
        graph.replay()
        return outputs
