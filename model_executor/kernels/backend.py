"""What all kernels share: the choice between Triton and the twin, the card, and how launches overlap."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace
from typing import Any, Generic, ParamSpec, TypeVar

import torch

try:
    import triton
    import triton.language as tl
    from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
    from triton.tools.tensor_descriptor import TensorDescriptor

    HAS_TRITON = True
except ModuleNotFoundError:  # The twins need no Triton; the runner refuses a GPU without it.
    triton = SimpleNamespace(jit=lambda function=None, **_: function or (lambda inner: inner))
    triton.constexpr_function = triton.jit
    tl = TensorDescriptor = None
    HAS_TRITON = False

__all__ = ["HAS_TRITON", "TensorDescriptor", "tl", "triton"]

P = ParamSpec("P")
R = TypeVar("R")
Variants = Mapping[Callable[..., Any], Callable[..., Any]]  # a kernel's `triton` -> what runs in its place
_variants = ContextVar[Variants | None]("variants", default=None)


def constant(value: float) -> Any:
    """A module's constant that kernels may read. The host reads its `value`."""
    return tl.constexpr(value) if HAS_TRITON else SimpleNamespace(value=value)


_INTERPRETED = constant(HAS_TRITON and triton.knobs.runtime.interpret)
_LN_2 = constant(math.log(2))


@dataclass
class Kernel(Generic[P, R]):
    """An operation with two implementations, chosen by where its first argument lives.

    Under `torch.export` that argument has a symbolic number of rows. A twin that cannot take one names a stand-in.
    """

    triton: Callable[P, R]
    reference: Callable[P, R]
    traced: Callable[P, R] | None = None

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        first: Any = args[0]
        kind = "cuda" if first.is_cuda else "cpu"
        if torch.is_autocast_enabled(kind):  # It would round a router's float32 product, and so choose other experts.
            with torch.autocast(kind, enabled=False):
                return self(*args, **kwargs)
        if first.is_cuda:
            return self.on_gpu()(*args, **kwargs)
        if self.traced is not None and isinstance(first.shape[0], torch.SymInt):
            return self.traced(*args, **kwargs)
        return self.reference(*args, **kwargs)

    def on_gpu(self) -> Callable[P, R]:
        variants = _variants.get()
        return self.triton if variants is None else variants.get(self.triton, self.triton)


@contextmanager
def using(variants: Variants | None) -> Iterator[None]:
    """For the calls that this thread makes within the block. None is the usual kernels."""
    token = _variants.set(variants)
    try:
        yield
    finally:
        _variants.reset(token)


@dataclass(frozen=True)
class Card:
    """What the kernels need to know of a GPU."""

    name: str
    processors: int
    shared_memory: int  # bytes that one program may use
    hopper: bool  # or later: tensor descriptors and programmatic dependent launch
    fp8: bool = False  # whether its tensor cores multiply fp8
    warp_groups: bool = False  # Hopper alone: the instructions that `kernels.hopper` is written for


@cache
def card_of(device: torch.device) -> Card:
    if device.type != "cuda":
        return Card("interpreter", processors=4, shared_memory=96 << 10, hopper=False)
    gpu: Any = torch.cuda.get_device_properties(device)
    hopper, fp8 = gpu.major >= 9, (gpu.major, gpu.minor) >= (8, 9)
    return Card(gpu.name, gpu.multi_processor_count, gpu.shared_memory_per_block_optin, hopper, fp8, gpu.major == 9)


def cdiv(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def power_of_two(n: int) -> int:
    """The smallest power of two that is at least n."""
    return 1 << max(n - 1, 0).bit_length()


@triton.jit
def wait(OVERLAP: tl.constexpr) -> None:
    """Wait until all earlier kernels have finished."""
    if OVERLAP:
        gdc_wait()


@triton.jit
def let_next_start(OVERLAP: tl.constexpr) -> None:
    """Let the next kernel run up to its `wait`."""
    if OVERLAP:
        gdc_launch_dependents()


@triton.jit
def prefetch(pointers: tl.tensor) -> None:
    """Ask for the 128 bytes at each address to be brought into L2."""
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [pointers.to(tl.int64)], tl.int32, is_pure=False, pack=1
    )


@triton.jit
def prefetch_rows(row_ptrs: tl.tensor, first: tl.tensor, COUNT: tl.constexpr, SIZE: tl.constexpr) -> None:
    """The same for COUNT values from column `first`, rounded up to 512 bytes, of rows that have SIZE values."""
    LINE: tl.constexpr = 8 * 128 // row_ptrs.dtype.element_ty.primitive_bitwidth
    for start in range(0, COUNT, 4 * LINE):
        column = tl.minimum(first + start + tl.arange(0, 4) * LINE, SIZE - 1)
        prefetch(row_ptrs[:, None] + column[None, :])


@triton.jit
def quick_log(x: tl.tensor) -> tl.tensor:
    """Two instructions, where `tl.log` takes over twenty. Near 1, the error of about 2e-7 is not relative."""
    if _INTERPRETED:
        return tl.log(x)
    else:
        return tl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1) * _LN_2
