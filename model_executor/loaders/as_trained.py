"""Tensors as a trainer leaves them: named through its wrappers, with its leftovers, or tied the other way round."""

import logging
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from model_executor.core.errors import CheckpointError
from model_executor.loaders.tensors import TensorSource
from model_executor.models import Model
from model_executor.weights.slots import slots_of
from model_executor.weights.weight_map import WeightMap

logger = logging.getLogger(__name__)

# torch.compile, FSDP, activation checkpointing and PEFT wrap single layers too.
_AROUND_ANY = re.compile(r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|base_layer)\.")
# DDP or DeepSpeed, PEFT, and TRL.
_AROUND_ALL = re.compile(r"^(module\.|base_model\.model\.|pretrained_model\.)+")
LEFTOVER = re.compile(r"(^|\.)(rotary_emb\.(cos|sin)_cached$|(v_head|value_head)\.)")
_ADAPTER = re.compile(r"\.(lora_[A-Za-z_]+|ia3_l|modules_to_save)(\.|$)")
EMBEDDING, HEAD = "embed_tokens.weight", "lm_head.weight"


class _Renamed(TensorSource):
    def __init__(self, stored: TensorSource, keys: Mapping[str, str]) -> None:
        """`keys` has the stored key of each name."""
        self._stored = stored
        self._keys = keys
        self.shapes = {name: stored.shapes[key] for name, key in keys.items()}

    def read_stored(self, names: Iterable[str]) -> Iterator[tuple[str, Any]]:
        name_of = {self._keys[name]: name for name in names}
        return ((name_of[key], value) for key, value in self._stored.read_stored(name_of))


def as_published(stored: TensorSource, model: Model) -> TensorSource:
    """The model's own tensors, under the names that it has without any wrapper."""
    slots = slots_of(model).keys()
    keys = unwrapped(stored.shapes, slots)
    weight_map = model.weight_map(keys)
    targets = {name: weight_map.target(name) for name in keys}
    strays = [name for name, target in targets.items() if target not in slots]
    if adapter := next(filter(_ADAPTER.search, strays), None):
        raise CheckpointError(
            f"The checkpoint holds {keys[adapter]}, a part of a LoRA or other PEFT adapter, among its weights. "
            "Save the adapter with PEFT's save_pretrained(), or merge it with merge_and_unload()."
        )
    if skipped := [keys.pop(name) for name in strays if LEFTOVER.search(name)]:
        more = f" and {len(skipped) - 2} more" if len(skipped) > 2 else ""
        logger.warning("Skipped %s%s: left over from training, and not used.", ", ".join(skipped[:2]), more)
    if model.config.tied_head and EMBEDDING in slots:
        keys = head_as_embedding(keys, weight_map)
    return _Renamed(stored, keys)


def head_as_embedding(keys: dict[str, str], weight_map: WeightMap) -> dict[str, str]:
    """For a tied model: a head that comes without the embedding takes that one's name."""
    names = {weight_map.target(name): name for name in keys}
    if EMBEDDING in names or HEAD not in names:
        return keys
    return {EMBEDDING if name == names[HEAD] else name: key for name, key in keys.items()}


def unwrapped(stored: Iterable[str], slots: Collection[str]) -> dict[str, str]:
    """The stored key of each name. A word that the model itself has in its names is no wrapper."""
    own_words = {word for slot in slots for word in slot.split(".")}

    def unless_own(found: re.Match[str]) -> str:
        return found[0] if found[0].partition(".")[0] in own_words else ""

    keys: dict[str, str] = {}
    for key in stored:
        name = _AROUND_ALL.sub(unless_own, _AROUND_ANY.sub(unless_own, key))
        if keys.setdefault(name, key) != key:
            raise CheckpointError(f"The checkpoint gives the same weights as {keys[name]} and as {key}.")
    return keys
