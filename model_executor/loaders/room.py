"""Weights that do not fit in memory are an error that says so."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from model_executor.core.errors import ConfigError
from model_executor.core.host_memory import free_bytes_with_swap
from model_executor.models import Model

_REMEDY = "`model-executor inspect` says which `quantization` would make them fit."


@contextmanager
def room_for_weights(model: Model, device: torch.device) -> Iterator[None]:
    """Around the loading. A host grants more memory than it has, and then kills the process, so it is asked first."""
    sizes = {name: weight.nbytes for name, weight in model.named_parameters()}
    size = sum(sizes.values()) - (sizes.get("lm_head.weight", 0) if model.config.tied_head else 0)
    taken = f"The weights take {size / 2**30:.1f} GiB"
    if device.type == "cpu" and size > (free := free_bytes_with_swap()):
        raise ConfigError(f"{taken}, but the host has {free / 2**30:.1f} GiB free. {_REMEDY}")
    try:
        yield
    except torch.OutOfMemoryError:
        raise ConfigError(f"{taken}, and do not fit in the free memory of {device}. {_REMEDY}") from None
    except (MemoryError, RuntimeError) as error:  # as under `ulimit -v`
        if isinstance(error, RuntimeError) and "allocate memory" not in str(error):
            raise
        raise ConfigError(f"{taken}, and the host refuses the memory to load them. {_REMEDY}") from None
