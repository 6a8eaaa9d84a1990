"""From a PEFT adapter's tensors to low-rank updates of a checkpoint's weights."""

import json
import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from model_executor.core.errors import CheckpointError
from model_executor.loaders.peft_files import ADAPTER_WEIGHTS, PeftFiles, StoredAdapter
from model_executor.loaders.peft_options import PeftOptions
from model_executor.loaders.tensors import SafetensorsSource
from model_executor.weights.weight_map import as_weight, some_keys

logger = logging.getLogger(__name__)

_FACTOR = re.compile(r"(?P<module>.+?)(?P<wrappers>(\.base_layer)*)\.lora_(embedding_)?(?P<half>[AB])(\.weight)?")
_STACKS = ("down_proj", "gate_up_proj")  # PEFT wraps the experts once for each that it targets: the outer one first


class Pair(NamedTuple):
    """The checkpoint's tensor `weight` gains scale * b @ a, or the transpose for an embedding table.

    For a stack of experts, both hold every expert's factors along the rank's axis.
    """

    weight: str
    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank]
    rank: int
    scale: float


class PeftTensors:
    """It reads no values, so its tensors may be on the meta device."""

    def __init__(self, name: str, config: dict[str, Any], tensors: Mapping[str, Tensor]) -> None:
        self.name = name
        self.options = PeftOptions(name, config)
        self.copies: dict[str, Tensor] = {}  # whole weights: PEFT saves the embeddings and the head if it adapts one
        self.unused: list[str] = []  # modules that have factors, but that the config does not target
        halves: defaultdict[tuple[str, int], dict[str, Tensor]] = defaultdict(dict)
        for stored, tensor in tensors.items():
            key = stored.removeprefix("base_model.model.")
            if found := _FACTOR.fullmatch(key):
                halves[found["module"], found["wrappers"].count(".")][found["half"]] = tensor
            else:
                self.copies[key.replace(".base_layer.", ".")] = tensor
        self.pairs = list(self._pairs(dict(sorted(halves.items()))))
        if not self.pairs:
            raise CheckpointError(f"The adapter {self.name} holds no lora_A and lora_B of a module that it targets.")

    def _pairs(self, halves: dict[tuple[str, int], dict[str, Tensor]]) -> Iterator[Pair]:
        for (module, depth), factors in halves.items():
            if len(factors) < 2 or any(each.dim() != 2 for each in factors.values()):
                raise CheckpointError(f"The adapter {self.name} lacks the two matrices lora_A and lora_B of {module}.")
            stacked = module.endswith(".experts")
            parameters = [f"{module}.{name}" for name in (_STACKS if stacked else ("weight",))]
            parameters = list(filter(self.options.targets_parameter, parameters))
            if depth < len(parameters):
                weight = target = parameters[depth]
            elif depth or stacked:
                raise CheckpointError(
                    f"The adapter {self.name} adapts {module}, but target_parameters does not say how."
                )
            elif self.options.targets_module(module):
                weight, target = f"{module}.weight", module
            else:
                self.unused.append(module)
                continue
            yield Pair(weight, factors["A"], factors["B"], self.options.rank(target), self.options.scale(target))


def read_shapes(stored: StoredAdapter) -> PeftTensors:
    """From the file's header alone."""
    shapes = SafetensorsSource(stored.path.parent, [ADAPTER_WEIGHTS]).shapes
    tensors = {key: torch.empty(shape, device="meta") for key, shape in shapes.items()}
    return PeftTensors(stored.name, stored.config, tensors)


def read_tensors(files: PeftFiles) -> PeftTensors:
    name = os.fsdecode(files.name)
    try:
        tensors = safetensors.torch.load(files.weights)
    except (SafetensorError, KeyError, ValueError) as error:
        raise CheckpointError(f"{ADAPTER_WEIGHTS} of {name} is truncated or damaged ({error}).") from None
    for key in filter(_FACTOR.fullmatch, tensors):
        tensors[key] = as_weight(key, tensors[key])
        if not tensors[key].isfinite().all():
            raise CheckpointError(f"The adapter {name} holds NaN or infinite values in {key}.")
    adapter = PeftTensors(name, json.loads(files.config), tensors)
    if adapter.unused:
        logger.warning(
            "The config of %s does not target %s. As in PEFT, it is left out.", name, some_keys(adapter.unused)
        )
    return adapter
