"""A step's inputs, by name, in one preallocated buffer that takes one copy to fill."""

from __future__ import annotations

from array import array
from bisect import bisect_left
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from model_executor.cache.layout import Kind
from model_executor.core.batch import Batch, LayerTensors, Places, Sequences, SharedPrefix, StepShape
from model_executor.core.cache_spec import PAGE_SIZE, pages_for
from model_executor.core.request import CachedSequence, Chunk
from model_executor.worker.shared_prefix import Sharing
from model_executor.worker.transfer import staged

Chunks = Sequence[Chunk[CachedSequence]]
Values = dict[str, array]  # by the input's name. Those that are shorter than their place are filled up with zeros.

_ALIGN = 4  # int32s. Triton compiles another variant for a pointer that is not a multiple of 16 bytes.
_IN_PAGE = np.arange(PAGE_SIZE, dtype=np.int32)


class StepInputs:
    """Where each input lies depends only on the step's shape, so a CUDA graph finds them again.

    The last draw's tokens lie at the front. A row's token id is looked up in the buffer itself, which lets the next
    step start before the host has seen what the last one drew. The page tables come last, since their size varies.
    """

    def __init__(self, largest: StepShape, max_length: int, axes: int, kinds: list[Kind], device: torch.device) -> None:
        self._axes, self._kinds, self._device = axes, kinds, device
        self._paged = tuple(kind.paged for kind in kinds)
        self._front = _aligned(largest.sequences)
        self.no_origin = largest.sequences - 1
        tables = 1 + sum(kind.paged for kind in kinds) * largest.sequences * pages_for(max_length)
        size = self._front + sum(map(_aligned, self._sizes(largest).values())) + tables
        self._buffer = torch.zeros(size, dtype=torch.int32, device=device)
        self._views_by_shape: dict[StepShape, dict[str, Tensor]] = {}
        self.default_adapter = 0  # the slot of sequences that name none: that of the model's own adapter, if it has one

    def keep_drawn(self, tokens: Tensor) -> None:
        # A failed draw is negative. Its request is fed one more row before the host notices.
        torch.clamp(tokens, min=0, out=self._buffer[: len(tokens)])

    def leading(self, length: int) -> Tensor:
        """With a copy of this, another rank has the same step."""
        return self._buffer[:length]

    def pack(self, chunks: Chunks, shape: StepShape, sharing: Sharing | None = None, *, rehearsal: bool = False) -> int:
        """Send the inputs to the device, padded to `shape`, and return the used length of the buffer.

        The chunks of one row must come first. A rehearsal writes to no page but 0, and counts in no tally.
        """
        decodes = count_decodes(chunks)
        ones, longer = chunks[:decodes], chunks[decodes:]
        if shape.width > 1:  # The device adds the drafts, and works out the slots.
            values, longer = self._tokens_before_drafts(chunks, shape.width), ()
        else:
            values = self._tokens(ones, longer)
        values |= self._sequences(chunks, decodes, shape)
        values["live_rows"] = array("i", [0 if rehearsal else len(values["lookups"])])
        if shape.width > 1:  # Padding has no origin, so it stays in page 0.
            values["lookups"].extend(range(self._front + len(values["lookups"]), self._front + shape.rows))
        self._lay_out_prompts(chunks, shape, values)
        if sharing is not None:
            values["shared"] = array("i", bytes(4 * len(chunks)))
            np.asarray(values["shared"])[sharing.rows] = sharing.length
            values["holder"] = array("i", sharing.rows[:1])
        if shape.adapted:
            values["adapters"] = self._adapters(chunks)
        tables = [array("i", [0])]  # what padding reads
        for index, kind in enumerate(self._kinds):
            if not kind.paged:
                values[f"slots {index}"] = array("i", [c.sequence.tables[index][0] * kind.stride for c in chunks])
                continue
            slots = _page_slots(ones, longer, index, kind.stride)
            values[f"slots {index}"] = array("i", [slot % PAGE_SIZE for slot in slots]) if rehearsal else slots
            own = [chunk.sequence.tables[index] for chunk in chunks]
            first = sum(map(len, tables))
            values[f"page_starts {index}"] = array("i", accumulate(map(len, own), initial=first))[:-1]
            tables += own if kind.stride == 1 else [_times(own, kind.stride)]
        parts: list[array | bytes] = []
        for name, room in _rooms(shape, self._axes, self._paged):
            given = values.get(name, b"")
            parts += given, bytes(4 * (room - len(given)))
        host = np.frombuffer(bytearray().join(parts + tables), np.int32)
        self._buffer[self._front : self._front + len(host)].copy_(staged(host, self._device), non_blocking=True)
        return self._front + len(host)

    def token_ids(self, shape: StepShape) -> Tensor:
        """Of the step that was packed last."""
        return self._buffer.index_select(0, self._views(shape)["lookups"])

    def origins(self, shape: StepShape) -> Tensor:
        """For the first of each `width` rows, its token's row in the last draw. Past all of those if it has none."""
        return self._views(shape)["lookups"][:: shape.width].clamp(max=self.no_origin)

    def catch_up(self, shape: StepShape, count: int, accepted: Tensor) -> None:
        """Move the first `count` sequences, of `width` rows each, past the drafts that the last draw has accepted.

        The host has packed them without knowing how many those are. `accepted` has the number for each origin.
        """
        views, width = self._views(shape), shape.width
        moves = accepted.index_select(0, self.origins(shape)[:count])
        views["positions"].view(self._axes, -1)[:, : count * width].unflatten(1, (count, width)).add_(moves[:, None])
        lengths = views["lengths"][:count].add_(moves)
        at = lengths[:, None] + torch.arange(-width, 0, dtype=torch.int32, device=self._device)
        page, in_page = at // PAGE_SIZE, at % PAGE_SIZE
        for index, kind in enumerate(self._kinds):
            if kind.paged:
                pages = views["pages"].index_select(0, (views[f"page_starts {index}"][:count, None] + page).flatten())
                torch.add(in_page.flatten(), pages, alpha=PAGE_SIZE, out=views[f"slots {index}"][: count * width])

    def draft_ids(self, shape: StepShape) -> Tensor:
        """[sequences, width - 1]: where a step that verifies drafts reads them."""
        return self._views(shape)["ids"].view(-1, shape.width)[:, 1:]

    def adapters(self, shape: StepShape) -> Tensor | None:
        """Each row's slot in the step that was packed last, if that has adapters."""
        return self._views(shape).get("adapters")

    def batch(
        self, shape: StepShape, layer_tensors: LayerTensors, injected: Tensor | None,
        host_lengths: Sequence[int], host_shared: Sequence[int] = (),
    ) -> Batch:  # fmt: skip
        """Of the step that was packed last, as layers read it."""
        views = self._views(shape)
        starts, lengths, counts, ticket = (views[name] for name in ("starts", "lengths", "counts", "ticket"))
        shared = SharedPrefix(views["shared"], views["holder"]) if shape.shared else None
        sequences = Sequences(
            starts, lengths, counts, ticket, shape.decodes, host_lengths, shared, shape.width, host_shared
        )
        return Batch(
            positions=views["positions"].view(self._axes, -1),
            sequences=sequences,
            token_types=views["token_types"] if shape.typed else None,
            injected=injected,
            live_rows=views["live_rows"],
            places=[self._places(views, index, kind) for index, kind in enumerate(self._kinds)],
            layer_tensors=layer_tensors,
        )

    def _sizes(self, shape: StepShape) -> dict[str, int]:
        return _sizes(shape, self._axes, self._paged)

    def _views(self, shape: StepShape) -> dict[str, Tensor]:
        if shape not in self._views_by_shape:
            if len(self._views_by_shape) > 256:  # Steps without a graph come in any shape.
                self._views_by_shape.clear()
            views, first = {}, self._front
            for name, size in self._sizes(shape).items():
                views[name] = self._buffer[first : first + size]
                first += _aligned(size)
            self._views_by_shape[shape] = views | {"pages": self._buffer[first:]}
        return self._views_by_shape[shape]

    @staticmethod
    def _places(views: dict[str, Tensor], index: int, kind: Kind) -> Places:
        if kind.paged:
            return Places(views[f"slots {index}"], views[f"page_starts {index}"], views["pages"])
        return Places(views[f"slots {index}"])

    def _tokens(self, ones: Chunks, longer: Chunks) -> Values:
        # On small models the host sets the pace, so the one-row chunks go through comprehensions.
        lookups = array("i", [row for chunk in ones if (row := chunk.sequence.pending_row) is not None])
        if len(lookups) == len(ones):
            ids = array("I", bytes(4 * len(ones)))
        else:  # An array of "i" is slower to fill.
            ids = array("I", [c.sequence.token_ids[c.start] if c.sequence.pending_row is None else 0 for c in ones])
            drawn = [chunk.sequence.pending_row for chunk in ones]
            lookups = array("i", [own if row is None else row for own, row in enumerate(drawn, self._front)])
        positions = array("i", [chunk.start + chunk.sequence.position_shift for chunk in ones])
        for chunk in longer:
            index = np.arange(chunk.start, chunk.end, dtype=np.int32)
            lookups.frombytes((index + (self._front + len(ids) - chunk.start)).tobytes())
            positions.frombytes((index + chunk.sequence.position_shift).tobytes())
            ids.fromlist(chunk.sequence.token_ids[chunk.start : chunk.end])
        return {"ids": ids, "lookups": lookups, "positions": positions}

    def _tokens_before_drafts(self, chunks: Chunks, width: int) -> Values:
        firsts = self._tokens(chunks, ())
        rows = np.arange(self._front, self._front + len(chunks) * width, dtype=np.int32)
        drawn = np.asarray(firsts["lookups"])
        rows[::width] = np.where(drawn < self._front, drawn, rows[::width])
        ids = np.asarray(firsts["ids"]).repeat(width)
        positions = np.asarray(firsts["positions"])[:, None] + _IN_PAGE[:width]
        values = {"ids": ids, "lookups": rows, "positions": positions}
        return {name: array("i", each.tobytes()) for name, each in values.items()}

    def _adapters(self, chunks: Chunks) -> array[int]:
        slots = np.array([chunk.sequence.adapter or self.default_adapter for chunk in chunks], np.int32)
        return array("i", slots.repeat([chunk.end - chunk.start for chunk in chunks]).tobytes())

    @staticmethod
    def _sequences(chunks: Chunks, decodes: int, shape: StepShape) -> Values:
        lengths = array("i", [chunk.end for chunk in chunks])
        padding = shape.sequences - len(chunks)
        if shape.decodes == shape.sequences or shape.width > 1:  # Sequences of padding read their own keys.
            lengths += array("i", [shape.width]) * padding
            starts = array("i", range(0, shape.rows + 1, shape.width))
            return {"starts": starts, "lengths": lengths, "counts": array("i", [shape.decodes or 0, shape.sequences])}
        starts = array("i", range(decodes))
        starts.extend(accumulate([chunk.end - chunk.start for chunk in chunks[decodes:]], initial=decodes))
        starts += array("i", [shape.rows]) * padding
        return {"starts": starts, "lengths": lengths, "counts": array("i", [decodes, len(chunks)])}

    def _lay_out_prompts(self, chunks: Chunks, shape: StepShape, values: Values) -> None:
        """Repeat the positions on each axis, and write the prompts' own positions and token types over them."""
        # A chunk of one row has its place by `position_shift`.
        counted = shape.rows == shape.sequences or all(chunk.sequence.positions is None for chunk in chunks)
        if self._axes == 1 and not shape.typed and counted:
            return
        values["positions"].frombytes(bytes(4 * (shape.rows - len(values["positions"]))))
        values["positions"] *= self._axes
        values["token_types"] = array("i", bytes(4 * shape.rows))
        for row, chunk in zip(values["starts"], chunks, strict=False):
            for name, given in (("positions", chunk.sequence.positions), ("token_types", chunk.sequence.token_types)):
                if given is not None and chunk.start < given.shape[-1]:
                    part = given[..., chunk.start : chunk.end]
                    np.asarray(values[name]).reshape(-1, shape.rows)[:, row : row + part.shape[-1]] = part


def count_decodes(chunks: Chunks) -> int:
    """The chunks of one row, which come first."""
    return bisect_left(chunks, True, key=lambda chunk: chunk.end - chunk.start > 1)


@lru_cache(maxsize=256)
def _rooms(shape: StepShape, axes: int, paged: tuple[bool, ...]) -> list[tuple[str, int]]:
    """What each input takes of the buffer."""
    return [(name, _aligned(size)) for name, size in _sizes(shape, axes, paged).items()]


def _sizes(shape: StepShape, axes: int, paged: tuple[bool, ...]) -> dict[str, int]:
    """Every input but the page tables, in the buffer's order. The ids come first, where `lookups` expects them."""
    rows, sequences = shape.rows, shape.sequences
    sizes = {"ids": rows, "lookups": rows, "positions": axes * rows, "token_types": rows, "live_rows": 1}
    sizes |= {"starts": sequences + 1, "lengths": sequences, "counts": 2, "ticket": 1}
    if shape.shared:
        sizes |= {"shared": sequences, "holder": 1}
    if shape.adapted:
        sizes["adapters"] = rows
    for index, is_paged in enumerate(paged):
        sizes[f"slots {index}"] = rows if is_paged else sequences
        if is_paged:
            sizes[f"page_starts {index}"] = sequences
    return sizes


def _aligned(size: int) -> int:
    return size + -size % _ALIGN


def _page_slots(ones: Chunks, longer: Chunks, kind: int, stride: int) -> array[int]:
    """The row of the layers' tensors that each of the step's rows writes."""
    step = stride * PAGE_SIZE
    slots = array("i", [c.sequence.tables[kind][c.start // PAGE_SIZE] * step + c.start % PAGE_SIZE for c in ones])
    for chunk in longer:
        first, offset = divmod(chunk.start, PAGE_SIZE)
        pages = np.array(chunk.sequence.tables[kind][first : pages_for(chunk.end)])
        slots.frombytes((pages[:, None] * step + _IN_PAGE).ravel()[offset : offset + chunk.end - chunk.start].tobytes())
    return slots


def _times(tables: list[array[int]], factor: int) -> array[int]:
    return array("i", (np.frombuffer(b"".join(tables), np.int32) * factor).tobytes())
