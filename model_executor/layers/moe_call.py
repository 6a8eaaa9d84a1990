"""A call to an MoE layer on its own, whose arguments no runner has checked."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from model_executor.core.errors import RequestError
from model_executor.kernels.bank import Bank
from model_executor.kernels.experts import fused_experts
from model_executor.kernels.routing import Gate, Routes, Rule, route

TEXT, IMAGE, VIDEO = 0, 1, 2


class Mixture(NamedTuple):
    """All that a layer's call reads."""

    name: str  # of its class, for messages
    token_types: Sequence[int]  # those that it has a bank for
    dtype: torch.dtype
    rule: Rule
    gates: Sequence[Gate]
    banks: Sequence[Bank]
    held: Tensor | None  # this rank's experts, if other ranks hold the rest


def call(layer: Mixture, x: Tensor, ids: Tensor | None, router_input: Tensor | None) -> Tensor:
    _check_rows(layer, x, router_input)
    types = _checked_types(layer, x, ids)
    rows = _as_rows(x)
    with torch.cuda.device_of(x):
        routes = route(rows if router_input is None else _as_rows(router_input), layer.gates, types, layer.rule)
        if layer.held is None:
            return fused_experts(rows, routes, layer.banks).view(x.shape)
        return held_experts(rows, routes, layer.banks, layer.held).view(x.shape)


def held_experts(x: Tensor, routes: Routes, banks: Sequence[Bank], held: Tensor) -> Tensor:
    """`fused_experts` for a rank whose banks have only the experts `held`, numbered through all of the layer's."""
    banks = [bank for bank in banks if len(bank.down)]
    held = held[: sum(len(bank.down) for bank in banks)]
    return fused_experts(x, routes.of_experts(held), banks, len(routes.counts))


def _as_rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1]).contiguous()


def _check_rows(layer: Mixture, x: Tensor, router_input: Tensor | None) -> None:
    router = layer.gates[0].weight
    if x.shape[-1:] != router.shape[1:] or x.dtype != layer.dtype or x.device != router.device:
        raise RequestError(
            f"{layer.name} takes rows of {router.shape[1]} in {layer.dtype} on {router.device}, "
            f"but x is {_described(x)}."
        )
    if router_input is None:
        return
    if router_input.shape != x.shape or router_input.dtype != x.dtype or router_input.device != x.device:
        raise RequestError(f"router_input must be {_described(x)}, as x is, but is {_described(router_input)}.")


def _described(rows: Tensor) -> str:
    return f"{list(rows.shape)} in {rows.dtype} on {rows.device}"


def _checked_types(layer: Mixture, x: Tensor, ids: Tensor | None) -> Tensor | None:
    """As the router takes them: 1 for the second bank, or None where there is only one."""
    two_banks = len(layer.gates) > 1
    if ids is None:
        if two_banks:
            raise RequestError(f"{layer.name} needs token_type_ids: 0 for text, 1 for an image, 2 for a video.")
        return None
    if ids.is_floating_point() or ids.shape not in (x.shape[:-1], (x.shape[:-1].numel(),)):
        raise RequestError(
            f"token_type_ids must be bool or integer, one for each row of x {list(x.shape)}, "
            f"but are {list(ids.shape)} in {ids.dtype}."
        )
    # Reading the ids waits for the device. Bools cannot be wrong for two banks, and a graph capture must not wait.
    always_valid = ids.dtype == torch.bool and two_banks
    capturing = x.is_cuda and torch.cuda.is_current_stream_capturing()
    if not always_valid and not capturing:
        strays = set(ids.unique().tolist()) - set(layer.token_types)
        if strays:
            raise RequestError(f"{layer.name} has no experts for the token type {int(min(strays))} in token_type_ids.")
    return (ids != TEXT).flatten().int() if two_banks else None
