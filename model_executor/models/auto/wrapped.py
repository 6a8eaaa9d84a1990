"""What the decoders and the encoders that run through transformers' modules have in common."""

import copy
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import nn

from model_executor.core.model_config import ModelConfig
from model_executor.models.auto.architecture import NO_INTERFACE, Unfit
from model_executor.models.base import Model
from model_executor.weights.slots import Slot, Slots, slots_of


class WrappedModel(Model):
    """It starts around one of transformers' models on the meta device, and then adopts one that has weights."""

    implementation = "transformers"

    #: The `attn_implementation` of the model that it adopts. None is transformers' own choice.
    attention: ClassVar[str | None] = None

    source: Any

    def __init__(self, config: ModelConfig, cls: Any, source_config: Any, stated_positions: int) -> None:
        with torch.device("meta"):
            super().__init__(config)
        del self.embed_tokens  # The source's takes its place.
        self.source_class, self.source_config = cls, source_config
        self.sealed = f"{cls.__name__} runs through transformers' modules"
        #: More than `config.max_positions` where RoPE changes with the length from there on.
        self.stated_positions = stated_positions

    def new_source(self) -> Any:
        """With transformers' own random weights, on the default device."""
        return new_model(self.source_class, self.source_config, self.embed_tokens.weight.dtype, self.attention)

    def adopt(self, source: Any) -> None:
        raise NotImplementedError

    def does_without(self, key: str) -> bool:
        """Whether it makes no difference if a checkpoint has this tensor or not."""
        return False

    def loaded_slots(self) -> Slots:
        """Under the names in the state dict of transformers' model."""
        return {name: Slot.of(tensor) for name, tensor in self.source.state_dict().items()} | slots_of(self.source)

    def text_modules(self) -> list[nn.Module]:
        return [self.source]

    def hold(self, source: Any, stack: nn.Module, **parts: nn.Module) -> None:
        """Only `source` is a child. The other names lead into it, and would have its weights counted twice."""
        self.source = source
        vars(self).update(embed_tokens=source.get_input_embeddings(), layers=layers_of(stack), **parts)


def new_model(cls: Any, config: Any, dtype: torch.dtype, attention: str | None) -> Any:
    options = {"dtype": dtype, "attn_implementation": attention, "experts_implementation": "eager"}
    try:
        return cls._from_config(copy.deepcopy(config), **options).eval()
    except KeyError as error:
        if error.args == (attention,):  # It has a class for each implementation that it knows.
            raise Unfit(NO_INTERFACE) from None
        raise


def layers_of(stack: nn.Module) -> nn.ModuleList:
    lists = [module for module in stack.modules() if isinstance(module, nn.ModuleList)]
    return max(lists, key=lambda layers: sum(weight.numel() for weight in layers.parameters()))


def head_of(module: Any, path: list[str], output_of: Callable[..., Any]) -> Any:
    """A twin whose stack of layers, at `path`, returns `output_of(last_hidden_state=inputs_embeds)`.

    What is left is the head, with whatever the family does to logits.
    """
    twin = copy.copy(module)
    if path:
        inner = head_of(getattr(module, path[0]), path[1:], output_of)
        vars(twin)["_modules"] = vars(module)["_modules"] | {path[0]: inner}
    else:
        twin.forward = lambda *_, inputs_embeds, **__: output_of(last_hidden_state=inputs_embeds)
    return twin
