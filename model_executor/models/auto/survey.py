"""One pass on the meta device, before any weight is read: what each call of attention asks for.

It also rules out what shows only in sequences too long to try: other masks, and positions that a model counts itself.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from model_executor.layers import PagedAttention
from model_executor.models.auto.architecture import NO_INTERFACE, Unfit
from model_executor.models.auto.passes import CURRENT, Pass, attend

SURVEYED = "model_executor_survey"

_SEQUENCES, _LENGTH = 2, 37  # No size in a model is likely to be this prime.
_APPLIED = {"scaling", "softcap", "s_aux"}
# The mask says all that the first three do, and the rest are not meant for attention.
_IDLE = {"sliding_window", "is_causal", "position_ids", "dropout", "use_cache", "return_dict", "logits_to_keep"}
_SIZED_BY_VALUES = "it sizes its tensors by a list of values that it reads on the host, so its masks cannot be checked"
_aten = torch.ops.aten


@dataclass
class Survey:
    attentions: list[PagedAttention] = field(default_factory=list)  # in the order of the calls
    top_k: dict[str, int] = field(default_factory=dict)  # by the name of each module of experts
    decoder: str = ""  # the name of the module between the embeddings and the head
    output_class: Any = None  # what that returns
    vocab_size: int = 0


@torch.no_grad()
def survey(model: Any, positions: int) -> Survey:
    """`model` is on the meta device, and was built with the attention implementation `SURVEYED`."""
    table = model.get_input_embeddings().weight
    counted, found = _CountedPositions(), Survey()
    ids = torch.empty(_SEQUENCES, _LENGTH, dtype=torch.int64, device="meta")
    embeds = table.new_empty(_SEQUENCES, _LENGTH, table.shape[1])
    with ExitStack() as stack:
        for name, module in model.named_modules():
            if isinstance(module, PreTrainedModel) and module is not model:
                stack.enter_context(module.register_forward_hook(partial(_note_decoder, found, name, embeds.shape)))
            if hasattr(module, "_apply_gate"):
                stack.enter_context(module.register_forward_hook(partial(_note_experts, found, name)))
        stack.enter_context(_Surveying(found, counted, positions).running())
        try:
            with counted:
                logits = model(inputs_embeds=embeds, position_ids=ids, attention_mask=ids, use_cache=False).logits
        except RuntimeError:
            if counted.gave_a_list:
                raise Unfit(_SIZED_BY_VALUES) from None
            raise
    if not found.attentions:
        raise Unfit(NO_INTERFACE)
    if counted.reach(logits):
        raise Unfit("it counts positions from the start of each step, and does not take them all from position_ids")
    if not found.decoder or logits.shape[:-1] != ids.shape or logits.shape[-1] > len(table):
        raise Unfit("its hidden states or logits have other sizes than its embedding table")
    found.vocab_size = logits.shape[-1]
    return found


def _note_decoder(found: Survey, name: str, shape: torch.Size, _: nn.Module, __: Any, output: Any) -> None:
    """The innermost returns first."""
    hidden = getattr(output, "last_hidden_state", None)
    if not found.decoder and hidden is not None and hidden.shape == shape:
        found.decoder, found.output_class = name, type(output)


def _note_experts(found: Survey, name: str, _: nn.Module, args: Any, __: Any) -> None:
    if len(args) == 3 and args[0].dim() == args[1].dim() == 2 and args[1].shape == args[2].shape:
        found.top_k[name] = args[1].shape[1]


class _CountedPositions(TorchDispatchMode):
    """Follows all that is computed from an `arange` over the sequence.

    Meta tensors have no values, so it also answers a model that reads some: with zeros, or with no rows.
    """

    def __init__(self) -> None:
        super().__init__()
        self._memory: dict[int, Any] = {}  # by storage, so that views and writes count too
        self.gave_a_list = False

    def reach(self, *values: Any) -> bool:
        tensors = (each for each in tree_leaves(values) if isinstance(each, Tensor))
        return any(id(each.untyped_storage()) in self._memory for each in tensors)

    def mark(self, values: Any) -> None:
        storages = (each.untyped_storage() for each in tree_leaves(values) if isinstance(each, Tensor))
        self._memory.update({id(storage): storage for storage in storages})

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is _aten._local_scalar_dense.default and args[0].is_meta:
            return torch.zeros((), dtype=args[0].dtype, device="cpu").item()
        if func is _aten._to_copy.default and args[0].is_meta and str(kwargs.get("device")) == "cpu":
            self.gave_a_list = True
            return torch.zeros(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype, device="cpu")
        if func is _aten.nonzero.default and args[0].is_meta:
            return torch.empty(0, args[0].dim(), dtype=torch.int64, device="meta")
        result = func(*args, **kwargs)
        counts = func.overloadpacket is _aten.arange and result.numel() == _LENGTH
        if counts or (self._memory and self.reach(args, kwargs)):
            self.mark(result)
        return result


class _Surveying(Pass):
    def __init__(self, found: Survey, counted: _CountedPositions, positions: int) -> None:
        self._found, self._counted, self._positions = found, counted, positions
        self._masks: list[tuple[Tensor, Callable[..., Tensor]]] = []
        self._windows: dict[Any, int | None] = {}

    def new_mask(self, rule: Callable[..., Tensor], dtype: torch.dtype) -> Tensor:
        mask = torch.empty(_SEQUENCES, 1, _LENGTH, _LENGTH, dtype=dtype, device="meta")
        self._masks.append((mask, rule))
        return mask

    def attend(self, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Any, **options: Any) -> Tensor:
        given = {name for name, value in options.items() if value is not None and value is not False}
        if unknown := sorted(given - _APPLIED - _IDLE):
            raise Unfit(f"its attention takes {unknown[0]}, which paged attention does not apply")
        rule = next((rule for made, rule in self._masks if made is mask), None)
        if rule is None:
            raise Unfit("its attention has a mask or a bias of its own, such as ALiBi, or no causal mask")
        heads, kv_heads = q.shape[1], k.shape[1]
        rows = {(each.shape[0], each.shape[2]) for each in (q, k, v)}
        if rows != {(_SEQUENCES, _LENGTH)} or v.shape[1] != kv_heads or heads % kv_heads:
            raise Unfit("its attention does not have one key and one value for each position")
        scale, cap = options.get("scaling"), options.get("softcap")
        if not all(number is None or (isinstance(number, Real) and float(number) > 0) for number in (scale, cap)):
            raise Unfit("its attention's scale or cap is no fixed number")
        if rule not in self._windows:
            self._windows[rule] = _window_of(rule, self._positions)
        if not getattr(module, "is_causal", True):  # Without padding, transformers goes by this and makes no mask.
            raise Unfit("its attention is not causal")
        self._found.attentions.append(
            PagedAttention(
                heads,
                kv_heads,
                max(k.shape[-1], v.shape[-1]),
                scale=float(scale or q.shape[-1] ** -0.5),
                window=self._windows[rule],
                soft_cap=cap and float(cap),
            )
        )
        out = v.new_empty(_SEQUENCES, _LENGTH, heads, v.shape[-1])
        if self._counted.reach(q, k, v):
            self._counted.mark(out)
        return out


def _window_of(rule: Callable[..., Tensor], positions: int) -> int | None:
    """`rule` says whether a query sees a key. It is asked about all keys, for queries up to the last position."""
    keys, zero = torch.arange(positions, device="cpu"), torch.zeros((), dtype=torch.int64, device="cpu")
    try:
        window = int(rule(zero, zero, keys[-1], keys).sum())
    except (IndexError, RuntimeError):  # It looks into a tensor of the pass, which is short and has no values.
        raise Unfit("its attention mask depends on more than positions, such as where images are") from None
    for position in {0, 1, positions // 3, positions // 2, max(window - 1, 0), min(window, positions - 1)}:
        back = position - keys
        if not (rule(zero, zero, keys[position], keys) == ((back >= 0) & (back < window))).all():
            raise Unfit("its attention mask is neither causal nor a sliding window")
    return window if window < positions else None


def _new_mask(*, mask_function: Callable[..., Tensor], dtype: torch.dtype = torch.float32, **_: Any) -> Tensor:
    surveying = CURRENT.get()
    assert isinstance(surveying, _Surveying)
    return surveying.new_mask(mask_function, dtype)


AttentionInterface.register(SURVEYED, attend)
AttentionMaskInterface.register(SURVEYED, _new_mask)
