"""Stand-ins for the twins that `torch.export` cannot follow, because they branch or loop on sizes and values."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from model_executor.kernels.vector import swiglu_reference

if TYPE_CHECKING:
    from model_executor.kernels.experts import Bank
    from model_executor.kernels.packed import Weight
    from model_executor.kernels.routing import Routes
    from model_executor.types.batch import Sequences


def linear_traced(x: Tensor, weight: Weight, bias: Tensor | None = None, gated: bool = False) -> Tensor:
    """Also takes a stack of weights [n, outputs, inputs], with x [n, rows, inputs]."""
    rows = x
    if not isinstance(weight, Tensor):  # in float32, as the twin does
        rows, weight, bias = x.float(), weight.unpack(torch.float32), None if bias is None else bias.float()
    y = F.linear(rows, weight, bias) if weight.dim() == 2 else torch.bmm(rows, weight.transpose(1, 2))
    return (swiglu_reference(y) if gated else y).to(x.dtype)


def attention_traced(
    q: Tensor, keys: Tensor, values: Tensor, sequences: Sequences, scale: float, window: int | None = None
) -> Tensor:
    """A traced pass has one sequence, which fills the cache in order. `q` are its last rows."""
    positions = torch.arange(keys.shape[0], device=q.device)
    back = (torch.arange(q.shape[0], device=q.device) + keys.shape[0] - q.shape[0])[:, None] - positions
    mask = back >= 0 if window is None else (back >= 0) & (back < window)
    query, k, v = (each.float().transpose(0, 1)[None] for each in (q, keys, values))
    out = F.scaled_dot_product_attention(query, k, v, mask, scale=scale, enable_gqa=True)
    return out[0].transpose(0, 1).to(q.dtype)


def experts_traced(x: Tensor, routes: Routes, banks: Sequence[Bank], out_of: int = 0) -> Tensor:
    """One batched product over the experts that have tokens, so a decode step reads and unpacks only those."""
    (tokens, slots), hidden, first = routes.weights.shape, x.shape[1], 0
    outputs = x.new_zeros(tokens * slots + 1, hidden)  # The last row takes the padding.
    for bank in banks:
        size = len(bank.down)
        # Shared experts go apart, or every expert's rows would be padded to all tokens.
        for low, high in ((0, size - bank.shared), (size - bank.shared, size)):
            if low < high:
                counts = routes.counts[first + low : first + high]
                used = counts.nonzero()[:, 0]
                place = torch.arange(counts.max().item(), device=x.device)
                visits, experts = routes.visits[first + low + used[:, None], place].long(), low + used
                inner = linear_traced(x[visits // slots], bank.gate_up[experts], gated=True)
                rows = torch.where(place < counts[used][:, None], visits, tokens * slots)
                outputs[rows] = linear_traced(inner, bank.down[experts])
        first += size
    return (outputs[:-1].view(tokens, slots, hidden) * routes.weights[..., None]).sum(1).to(x.dtype)
