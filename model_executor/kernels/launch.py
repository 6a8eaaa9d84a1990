"""Launches kernels, or only compiles them."""

from __future__ import annotations

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch import Tensor

from model_executor.kernels.backend import card_of, triton

_submitted = ContextVar[set[Any] | None]("submitted", default=None)  # the launches within `compiling_in_parallel`
_PLAIN = {int, float, type(None)}
_launched: dict[Any, tuple[Any, ...]] = {}


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
    """Run a kernel whose constant `OVERLAP` says whether it may start before the previous one has finished.

    Such a kernel must call `wait` before it writes, or reads what this pass has written. Weights, the step's inputs and
    earlier steps' keys it may read before.
    """
    if 0 in grid:
        return
    # Layers repeat each other's launches, and Triton's way to each takes longer than a small model's work on the GPU.
    # So a launch that agrees with an earlier one, in all that a variant could depend on, goes straight to its code.
    device, submitted = args[0].device, _submitted.get()
    traits, values = [kernel.fn, device, *constants.values()], list(args)
    for index, argument in enumerate(args):
        if type(argument) in _PLAIN:
            traits.append(argument)
        elif isinstance(argument, Tensor):
            values[index] = address = argument.data_ptr()
            traits += argument.dtype, address % 16
        else:  # a tensor descriptor, or a number of another type
            traits += (argument.base.dtype, *argument.block_shape) if hasattr(argument, "block_shape") else (argument,)
    key = tuple(traits)
    if submitted is None and (known := _launched.get(key)):
        run, stream_of, handles, in_order, _ = known
        run(*(*grid, 1, 1)[:3], stream_of(device.index), *handles, None, None, None, *values, *in_order)
    elif submitted is None or key not in submitted:
        constants["OVERLAP"] = overlap = card_of(device).hopper
        # Triton 3.10 stops fusing multiply-adds unless asked; our accuracy and speed are measured with them.
        options = {"launch_pdl": overlap, "enable_fp_fusion": True}
        compiled = kernel.run(*args, grid=grid, warmup=submitted is not None, **options, **constants)
        if submitted is not None:
            submitted.add(key)
        elif compiled is not None:  # The interpreter compiles nothing.
            _remember(key, compiled, [constants[name] for name in kernel.arg_names[len(args) :]])


def _remember(key: Any, compiled: Any, constants: list[Any]) -> None:
    if len(_launched) > 4096:  # Sizes are part of the key.
        _launched.clear()
    handles = compiled.function, compiled.packed_metadata
    _launched[key] = compiled.run, triton.runtime.driver.active.get_current_stream, handles, constants, compiled


@contextmanager
def compiling_in_parallel() -> Iterator[None]:
    """Within this block kernels are compiled, on all cores, but not run: their outputs hold garbage."""
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool, triton.AsyncCompileMode(pool):
        token = _submitted.set(set())
        try:
            yield
        finally:
            _submitted.reset(token)


def is_compiling() -> bool:
    return _submitted.get() is not None
