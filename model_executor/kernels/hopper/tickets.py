"""Tiles differ in cost, so after its first a program draws them from a counter as it becomes free."""

from __future__ import annotations

from functools import cache

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.runtime import driver


def ticket_counter(device: torch.device) -> Tensor:
    """A zero that belongs to the current stream, whose kernels run one after another and each leave a zero there."""
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():  # A graph may be replayed on any stream.
        return torch.zeros(1, dtype=torch.int32, device=device)
    return _counter(device, driver.active.get_current_stream(device.index))


@cache
def _counter(device: torch.device, stream: int) -> Tensor:
    return torch.zeros(1, dtype=torch.int32, device=device)


@gluon.jit
def next_ticket(counter_ptr: gl.tensor) -> gl.tensor:
    return gl.num_programs(0) + gl.atomic_add(counter_ptr, 1, sem="relaxed")


@gluon.jit
def hand_in(counter_ptr: gl.tensor, ticket: gl.tensor, tiles: gl.tensor) -> None:
    """A program's last ticket. Each tile ends in one draw, so the program that made the last of all can tell."""
    gl.store(counter_ptr, 0, ticket == gl.num_programs(0) + tiles - 1)
