"""A trainer's turn: an update of all the weights from the device, then sleeping and waking."""

import math
import statistics
from functools import partial
from typing import Any

import torch
from torch import Tensor

from model_executor.api.runner import Runner
from model_executor.bench.timing import wall_seconds
from model_executor.config.settings import Settings
from model_executor.core.errors import ConfigError
from model_executor.core.params import SamplingParams
from model_executor.weights.slots import Slot

_REPEATS = 3


def time_training(settings: Settings) -> dict[str, Any]:
    """The first sleep also pins the host's memory, so `sleep_seconds` and `wake_seconds` are the second's."""
    with Runner(**vars(settings)) as runner:
        if "generate" not in runner.tasks:
            raise ConfigError("The update workload needs a model that generates.")
        device, answer = runner.model.embed_tokens.weight.device, partial(_answer, runner)
        update = partial(runner.update_weights, _random_tensors(runner))
        runs = [wall_seconds(update) for _ in range(_REPEATS)]
        del update
        expected, row = answer(), dict[str, Any](seconds=statistics.median(runs), runs=runs)
        for _ in range(2):
            row["sleep_seconds"] = wall_seconds(runner.sleep)
            row["asleep_bytes"] = torch.cuda.memory_reserved(device) if device.type == "cuda" else None
            row["wake_seconds"] = wall_seconds(runner.wake)
        if answer() != expected:
            raise RuntimeError("The runner answers differently after waking.")
        return row


def _answer(runner: Runner) -> list[int]:
    params = SamplingParams(temperature=0, max_new_tokens=8, ignore_eos=True)
    return runner.generate([[1, 2, 3]], params)[0].token_ids


def _random_tensors(runner: Runner) -> dict[str, Tensor]:
    """They overlap in one buffer, so that the card need not hold the model twice."""
    shapes = {name: slot.shape for name, slot in runner.model.loaded_slots().items() if isinstance(slot, Slot)}
    values = runner.model.embed_tokens.weight.new_empty(max(map(math.prod, shapes.values()))).normal_(0, 0.02)
    return {name: values[: math.prod(shape)].view(shape) for name, shape in shapes.items()}
