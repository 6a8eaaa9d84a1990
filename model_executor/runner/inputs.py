"""Packs a step's chunks into one preallocated buffer, with one copy to the device."""

from __future__ import annotations

from array import array
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from model_executor.runner.transfer import staged
from model_executor.types.batch import PAGE_SIZE, Batch, Sequences, pages_for
from model_executor.types.request import CachedSequence, Chunk

_ALIGN = 4  # int32s. Triton compiles another variant for a pointer that is not a multiple of 16 bytes.


class InputBuffer:
    """Where each input lies depends only on the numbers of rows and sequences, so a CUDA graph finds them again.

    The last draw's tokens lie at the front. A row's token id is looked up in the buffer itself, which lets the next
    step start before the host has seen what the last one drew.
    """

    def __init__(self, max_tokens: int, max_sequences: int, max_length: int, axes: int, device: torch.device) -> None:
        self._axes, self._front = axes, -(-max_sequences // _ALIGN) * _ALIGN
        size = self._front + (4 + axes) * max_tokens + (3 + pages_for(max_length)) * max_sequences + 10 * _ALIGN
        self._buffer = torch.zeros(size, dtype=torch.int32, device=device)

    def keep_drawn(self, tokens: Tensor) -> None:
        # A failed draw is negative. Its request is fed one more row before the host notices.
        torch.clamp(tokens, min=0, out=self._buffer[: len(tokens)])

    def pack(
        self, chunks: Sequence[Chunk[CachedSequence]], kv_cache: list[tuple[Tensor, Tensor]]
    ) -> tuple[Tensor, Batch]:
        """The rows' token ids, and their batch. The chunks of one row must come first."""
        ids, lookups, slots, lengths, page_starts, pages = (array("i") for _ in range(6))
        starts, decodes = array("i", [0]), 0
        positions, special = array("i"), []
        for chunk in chunks:
            sequence, start, end, row = chunk.sequence, chunk.start, chunk.end, len(ids)
            if end - start == 1:
                decodes += 1
                drawn = sequence.pending_row
                ids.append(sequence.token_ids[start] if drawn is None else 0)
                lookups.append(self._front + row if drawn is None else drawn)
                slots.append(sequence.pages[start // PAGE_SIZE] * PAGE_SIZE + start % PAGE_SIZE)
                positions.append(start + sequence.position_shift)
            else:
                index = np.arange(start, end, dtype=np.int32)
                ids.fromlist(sequence.token_ids[start:end])
                lookups.frombytes((index + (self._front + row - start)).tobytes())
                slots.frombytes(
                    (np.array(sequence.pages)[index // PAGE_SIZE] * PAGE_SIZE + index % PAGE_SIZE).tobytes()
                )
                positions.frombytes((index + sequence.position_shift).tobytes())
            if sequence.positions is not None or sequence.token_types is not None:
                special.append((row, chunk))
            starts.append(len(ids))
            lengths.append(end)
            page_starts.append(len(pages))
            pages += sequence.pages

        positions *= self._axes
        types = _apply_layouts(special, positions, len(ids))
        sent = self._send(ids, lookups, positions, types, slots, starts, lengths, page_starts, pages)
        return self._buffer.index_select(0, sent[1]), Batch(
            positions=sent[2].view(self._axes, -1),
            token_types=sent[3] if np.any(types) else None,
            slots=sent[4],
            sequences=Sequences(sent[5], sent[6], sent[7], sent[8], decodes, lengths),
            kv_cache=kv_cache,
        )

    def _send(self, *parts: array[int]) -> list[Tensor]:
        host, sizes = array("i"), []
        for part in parts:
            padding = -len(part) % _ALIGN
            host += part
            host.fromlist([0] * padding)
            sizes += [len(part), padding]
        target = self._buffer[self._front : self._front + len(host)]
        target.copy_(staged(host, target.device), non_blocking=True)
        return list(target.split_with_sizes(sizes)[::2])


def _apply_layouts(
    rows_and_chunks: list[tuple[int, Chunk[CachedSequence]]], positions: array[int], rows: int
) -> array[int]:
    """Write the prompts' own 3-D positions over `positions`, and return the rows' token types."""
    types = array("i", bytes(4 * rows))
    for row, chunk in rows_and_chunks:
        sequence = chunk.sequence
        for given, target in ((sequence.positions, positions), (sequence.token_types, types)):
            if given is not None and chunk.start < given.shape[-1]:
                part = given[..., chunk.start : chunk.end]
                np.asarray(target).reshape(-1, rows)[:, row : row + part.shape[-1]] = part
    return types
