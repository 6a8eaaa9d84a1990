"""Give a model that was built on the meta device its memory and its weights."""

import torch
from torch import nn
from tqdm import tqdm

from model_executor.loaders.quantized import QuantizedSource
from model_executor.loaders.tensors import TensorSource
from model_executor.weights.slots import Slot, slots_of
from model_executor.weights.weight_map import LoadPlan, WeightMap


def load_weights(
    model: nn.Module, source: TensorSource | QuantizedSource, weight_map: WeightMap, device: torch.device
) -> None:
    LoadPlan(slots_of(model), weight_map, source.shapes)  # A mismatch is reported before any memory is taken.
    allocate(model, device)
    plan = LoadPlan(slots_of(model), weight_map, source.shapes)
    tensors = source.read(needed := plan.needed)
    for key, tensor in tqdm(tensors, "Loading weights", len(needed), leave=False, delay=2, disable=None):
        plan.write(key, tensor)


def randomize_weights(model: nn.Module, device: torch.device) -> None:
    """Matrices N(0, 0.02), norms 1 and biases 0, made on the device, the same every time."""
    allocate(model, device)
    generator = torch.Generator(device).manual_seed(0)
    for name, slot in slots_of(model).items():
        if not isinstance(slot, Slot):
            continue
        if not isinstance(slot.view, torch.Tensor):
            values = torch.empty(slot.view.shape, dtype=slot.view.owner.dtype, device=device)
            slot.write(values.normal_(0, 0.02, generator=generator))
        elif name.endswith("bias") or len(slot.shape) == 1:
            slot.view.fill_(0 if name.endswith("bias") else 1)
        else:
            slot.view.normal_(0, 0.02, generator=generator)


def derive_weights(model: nn.Module) -> None:
    """Once weights have been written: a layer that computes tensors from them does so, children first."""
    with torch.no_grad():
        for module in reversed(list(model.modules())):
            if derive := getattr(module, "derive_weights", None):
                derive()


def allocate(model: nn.Module, device: torch.device) -> None:
    """Unlike `to_empty`, this keeps the values of buffers."""
    for module in model.modules():
        for name, value in module.named_parameters(recurse=False):
            setattr(module, name, nn.Parameter(value.new_empty(value.shape, device=device), requires_grad=False))
    model.to(device)
