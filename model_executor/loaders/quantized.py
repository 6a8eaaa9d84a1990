"""A published quantised checkpoint: its tensors as packed weights, and the model laid out to hold them."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping

import torch
from torch import Tensor, nn

from model_executor.core.errors import CheckpointError, ConfigError
from model_executor.core.registry import SCHEMES
from model_executor.kernels.packed import Weight
from model_executor.layers import MultimodalMoE, TextMoE
from model_executor.loaders.as_trained import unwrapped
from model_executor.loaders.quantized_formats.base import Format
from model_executor.loaders.tensors import TensorSource
from model_executor.models import Model
from model_executor.weights.packed_weight import PackedView, PackedWeight
from model_executor.weights.quantization import packable, scheme_names, set_scheme
from model_executor.weights.slots import Joined, Slot, Unread, slots_of
from model_executor.weights.weight_map import LoadPlan, WeightMap, as_weight


class QuantizedSource:
    """Shows each quantised weight under the name and shape that it has unquantised, so the usual checks apply."""

    def __init__(self, stored: TensorSource, form: Format, device: torch.device) -> None:
        self._stored, self.form, self._device = stored, form, device
        self._extras = [key for key in stored.shapes if key.rpartition(".")[2] in form.extras]
        needed = dict.fromkeys(key for key in stored.shapes if key.rpartition(".")[2] not in form.extras)
        self.packed = form.quantized_weights(needed)
        taken = {key for keys in self.packed.values() for key in keys}
        self.shapes = {key: stored.shapes[key] for key in needed if key not in taken}
        for weight, keys in self.packed.items():
            if weight in self.shapes:
                raise CheckpointError(f"The checkpoint gives the same weights as {weight} and as {keys[0]}.")
            self.shapes[weight] = self._shape(keys)

    def _shape(self, keys: tuple[str, ...]) -> tuple[int, ...]:
        stored = self._stored.shapes
        if missing := [key for key in keys if key not in stored]:
            raise CheckpointError(f"The checkpoint lacks {', '.join(missing)}, part of a {self.form.name} weight.")
        if len(stored[keys[0]]) < 2:
            raise CheckpointError(f"{keys[0]} is quantised, but is not a matrix.")
        shape, others = self.form.shapes(stored[keys[0]])
        for key, expected in zip(keys[1:], others, strict=True):
            one_value = math.prod(stored[key]) == math.prod(expected) == 1  # It comes with any number of axes.
            if stored[key] != expected and not one_value:
                raise CheckpointError(f"{key} has shape {list(stored[key])}, but the config makes it {list(expected)}.")
        return shape

    def drop_zeros(self, names: Iterable[str]) -> None:
        """Those of these tensors that hold only zeros are no longer shown."""
        for name, tensor in self._stored.read(names):
            if not tensor.any():
                del self.shapes[name]

    def read(self, names: Iterable[str]) -> Iterator[tuple[str, Weight | Unread]]:
        for key, value in self._stored.read_stored(self._extras):
            self.form.check_extra(key, torch.as_tensor(value))
        name_of = {self.packed.get(name, (name,))[0]: name for name in names}
        # Scales and zeros are small, and may lie in any shard. Read first, they keep no large tensor waiting.
        small = (key for name in name_of.values() for key in self.packed.get(name, ())[1:])
        companions = {key: torch.as_tensor(value).clone() for key, value in self._stored.read_stored(small)}
        for key, value in self._stored.read_stored(name_of):
            if keys := self.packed.get(name_of[key]):
                tensors = [torch.as_tensor(value), *map(companions.pop, keys[1:])]
                self._require_dtypes(keys, tensors)
                yield name_of[key], self.form.pack(tensors, self._device)
            elif value.dtype in self.form.dtypes[0]:
                raise CheckpointError(f"The checkpoint lacks {self.form.keys(key)[-1]}, the scales of {key}.")
            else:
                yield key, as_weight(key, value)

    def _require_dtypes(self, keys: tuple[str, ...], tensors: list[Tensor]) -> None:
        for key, tensor, dtypes in zip(keys, tensors, self.form.dtypes, strict=True):
            if tensor.dtype not in dtypes:
                raise CheckpointError(f"{key} is stored as {tensor.dtype}, but {self.form.name} needs {dtypes[0]}.")


def listed_floats(model: Model, form: Format, stored_names: Iterable[str]) -> dict[str, str] | None:
    """The unquantised tensor of each slot that has one, by names alone. None if they show no quantised weight."""
    slots = slots_of(model)
    names = unwrapped(stored_names, slots)
    taken = {key for keys in form.quantized_weights(names).values() for key in keys}
    if not taken:
        return None
    weight_map = model.weight_map(names)
    floats: dict[str, str] = {}
    for name in names:
        if name not in taken and name.rpartition(".")[2] not in form.extras:
            slot = slots.get(target := weight_map.target(name))
            floats |= dict.fromkeys(slot.parts if isinstance(slot, Joined) else [target], name)
    return floats


def lay_out_by_config(
    model: nn.Module,
    layers: nn.Module,
    form: Format,
    setting: Mapping[str, str],
    floats: Mapping[str, str] | None = None,
) -> None:
    """For a plan or random weights. `floats` win over the config's lists, which may not spell names as we do."""
    # vLLM's users name the checkpoint's format, such as awq, which is no scheme.
    unknown = {part: name for part, name in setting.items() if name != "none" and name not in SCHEMES}
    for part, name in (unknown or scheme_names(layers, setting)).items():
        if name != form.scheme_name:
            raise ConfigError(
                f"quantization asks for {part} in {name}, but the checkpoint is already quantised with {form.name}. "
                "Leave the setting out, since a quantised checkpoint needs no flag, or load the unquantised one."
            )
    if floats is None:
        _lay_out(model, layers, form, lambda slot: slot if form.leaves_out(slot) else None)
    else:
        _lay_out(model, layers, form, floats.get)


def lay_out_by_tensors(model: nn.Module, layers: nn.Module, source: QuantizedSource, weight_map: WeightMap) -> None:
    """The tensors have the last word, since configs do not list all that they leave out."""
    own_slots = slots_of(model)
    biases = (weight.removesuffix("weight") + "bias" for weight in source.packed)  # AutoGPTQ gives every layer one.
    source.drop_zeros([key for key in biases if key in source.shapes and weight_map.target(key) not in own_slots])
    steps = LoadPlan(own_slots, weight_map, source.shapes).steps
    float_keys = {slot: key for key, (slots, _) in steps.items() if key not in source.packed for slot in slots}
    _lay_out(model, layers, source.form, float_keys.get)


def _lay_out(model: nn.Module, layers: nn.Module, form: Format, float_key: Callable[[str], str | None]) -> None:
    """`float_key` names the unquantised tensor that fills a slot, or gives None for a packed one."""
    packables = list(packable(layers))
    for weights in packables:
        set_scheme(weights, form.scheme)
    slot_names: dict[Tensor | PackedWeight, list[str]] = defaultdict(list)
    for name, slot in slots_of(model).items():
        if isinstance(slot, Slot) and isinstance(slot.view, PackedView):
            slot_names[slot.view.owner].append(name)
    separable = _with_separable_shared(layers)
    for weights in packables:
        names = [name for weight in weights.weights for name in slot_names[weight]]
        floats = list(filter(float_key, names))
        if not floats:
            continue
        if weights.owner in separable and all(".shared_experts." in name for name in floats):
            set_scheme(weights, None)
            separable[weights.owner].set_shared_apart()
            set_scheme(weights, form.scheme)
        # A partly packed Linear is unpacked. For a bank of experts, that would undo nearly all of the saving.
        elif weights.all_or_none and len(floats) < len(names):
            key = float_key(floats[0]) or floats[0]
            raise CheckpointError(
                f"{key} is not quantised, or lacks {form.keys(key)[-1]}, while other experts of its layer are. "
                "This layer's experts must all have one format."
            )
        else:
            set_scheme(weights, None)


def _with_separable_shared(layers: nn.Module) -> dict[nn.Module, TextMoE]:
    """By their experts. The kernels take two banks, and a layer for images has both in use."""
    paired = {module.text for module in layers.modules() if isinstance(module, MultimodalMoE)}
    return {each.experts: each for each in layers.modules() if isinstance(each, TextMoE) and each not in paired}
