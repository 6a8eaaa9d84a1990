"""A rank's share of a whole model that already has its weights, as an export does. The two have the same slots."""

import torch
from torch import Tensor

from model_executor.kernels.packed import Packed, Weight
from model_executor.loaders.load import allocate
from model_executor.models import Model
from model_executor.weights.slots import Cut, Slot, slots_of


def load_share(model: Model, whole: Model, device: torch.device) -> None:
    allocate(model, device)
    sources = slots_of(whole)
    for name, slot in slots_of(model).items():
        if isinstance(slot, Slot) and slot.view.numel():
            source = sources[name]
            assert isinstance(source, Slot)
            slot.write(_taken(source, slot.cut))
    model.pooling.load_state_dict(whole.pooling.state_dict())  # It has no slots.


def _taken(source: Slot, cut: Cut | None) -> Weight:
    view = source.view
    if cut is None:
        return view
    if isinstance(view, Tensor):
        return cut.take(view.reshape(source.shape))
    if view.inputs == source.shape[-1]:
        return cut.take(_rows(view))
    # The down projection of several shared experts, [hidden, experts, width]. Each was rounded by itself.
    if cut.blocks > 1:
        return cut.across(1).take(_rows(view))
    return view[:, cut.start // view.inputs : cut.end // view.inputs]


def _rows(weight: Packed) -> Packed:
    return weight.map(lambda part: part.flatten(0, -2))
