"""An export's tensors, which are a model's parameters as they run: nothing is joined, transposed or rounded.

They are stored under the parameters' names. Whoever renames a parameter adds the old name to `_RENAMED`.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

from model_executor.core.errors import CheckpointError
from model_executor.kernels.packed import GROUPS, Packed
from model_executor.layers import TextMoE
from model_executor.loaders.load import allocate
from model_executor.loaders.manifest import MANIFEST
from model_executor.loaders.tensors import TensorSource
from model_executor.weights.packed_weight import PackedWeight, operand
from model_executor.weights.schemes import Fp8, Int4, Int8, Mxfp4, Nvfp4, Scheme
from model_executor.weights.slots import Slot, Slots
from model_executor.weights.weight_map import LoadPlan, WeightMap

_RENAMED = WeightMap()
_SHARED_APART = "shared_apart"  # in the layout of a bank that holds only routed experts

Dtypes = tuple[torch.dtype | None, torch.dtype]  # the export's and the runner's


def packed_layouts(model: nn.Module) -> dict[str, Any]:
    """Layouts, not schemes: an export opens whatever rounded its weights, and however that changes later."""
    weights = {name: operand(module) for name, module in model.named_modules() if isinstance(module, PackedWeight)}
    layouts = {name: _layout(weight) for name, weight in weights.items() if isinstance(weight, Packed)}
    for name, module in model.named_modules():
        if isinstance(module, TextMoE) and module.shared_bank is not None and f"{name}.experts.down" in layouts:
            layouts[f"{name}.experts.down"][_SHARED_APART] = True
    return layouts


def restore_layouts(model: nn.Module, layouts: Mapping[str, Any]) -> None:
    """Give a model on the meta device the packed weights that `packed_layouts` has found in another."""
    for name, module in list(model.named_modules()):
        layout = layouts.get(f"{name}.experts.down")
        if isinstance(module, TextMoE) and isinstance(layout, Mapping) and layout.get(_SHARED_APART):
            module.set_shared_apart()
    parameters = dict(model.named_parameters())
    for stored, layout in layouts.items():
        if (name := _RENAMED.target(stored)) not in parameters:
            raise CheckpointError(f"{MANIFEST} has {stored} as quantised, but the model has no such weight.")
        path, _, attribute = name.rpartition(".")
        delattr(owner := model.get_submodule(path), attribute)
        setattr(owner, attribute, PackedWeight(parameters[name], _scheme(stored, layout)))


def _layout(weight: Packed) -> dict[str, Any]:
    layout = {"format": weight.format, "group": weight.group}
    return layout | {"bits": "arranged"} if weight.is_fp4 else layout


def _scheme(name: str, layout: Any) -> Scheme:
    match layout:
        case {"format": "int8", "group": group} if group in (None, *GROUPS):
            return Int8(group)
        case {"format": "fp8", "group": group} if group in (None, *GROUPS):
            return Fp8(group)
        case {"format": "int4", "group": group} if group in GROUPS:
            return Int4(group)
        case {"format": "mxfp4", "group": 32, "bits": "arranged"}:
            return Mxfp4()
        case {"format": "nvfp4", "group": 32, "bits": "arranged"}:
            return Nvfp4()
    raise CheckpointError(f"{MANIFEST} gives {name} the layout {layout}, which this release does not know.")


def load_exported(
    model: nn.Module, source: TensorSource, unused: tuple[str, ...], dtypes: Dtypes, device: torch.device
) -> None:
    """`unused` are patterns of tensors to leave out."""
    keys = _checked_keys(model, source, unused)
    allocate(model, device)
    targets = model.state_dict()
    tensors = _read(source, keys, targets, dtypes)
    for name, tensor in tqdm(tensors, "Loading weights", len(keys), leave=False, delay=2, disable=None):
        targets[name].copy_(tensor)


def map_exported(model: nn.Module, source: TensorSource, unused: tuple[str, ...], dtypes: Dtypes) -> None:
    """Make the mapped files the parameters of a model on the meta device. It cannot run, and takes no memory."""
    keys = _checked_keys(model, source, unused)
    model.load_state_dict(dict(_read(source, keys, model.state_dict(), dtypes)), assign=True)


def _checked_keys(model: nn.Module, source: TensorSource, unused: tuple[str, ...]) -> list[str]:
    slots: Slots = {name: Slot.of(tensor) for name, tensor in model.state_dict().items()}
    return list(LoadPlan(slots, _RENAMED | WeightMap(ignore=unused), source.shapes).steps)


def _read(
    source: TensorSource, keys: list[str], targets: Mapping[str, Tensor], dtypes: Dtypes
) -> Iterator[tuple[str, Tensor]]:
    for key, tensor in source.read_stored(keys):
        target = targets[name := _RENAMED.target(key)]
        # A scale's bits matter, and it stays in float32 whatever the export's dtype is.
        converted = (tensor.dtype, target.dtype) == dtypes and not key.endswith(".scales")
        if tensor.dtype != target.dtype and not converted:
            raise CheckpointError(f"{key} is stored as {tensor.dtype}, but {MANIFEST} makes it {target.dtype}.")
        yield name, tensor
