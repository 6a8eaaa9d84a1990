"""What a drafter is asked, and what it is told."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from model_executor.config.settings import Settings
from model_executor.core.batch import Batch, Sequences
from model_executor.core.request import Request
from model_executor.loaders.checkpoint import Checkpoint
from model_executor.models import Model
from model_executor.weights.sharding import Shard
from model_executor.worker.link import Link


class Source(NamedTuple):
    """What a drafter is built from. Until `load`, the model is on the meta device."""

    model: Model
    settings: Settings
    checkpoint: Checkpoint
    state_dict: Mapping[str, Any] | None = None
    shard: Shard | None = None


class Limits(NamedTuple):
    sequences: int  # in a step
    rows: int  # in a step
    length: int  # of a sequence


class Target(Protocol):
    """The model that verifies the drafts, whole even where it is split over ranks."""

    link: Link

    def embed(self, token_ids: Tensor) -> Tensor: ...

    def joined_logits(self, hidden: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class Drafting:
    """A step that is about to verify drafts. In a CUDA graph, its last sequences are padding."""

    target: Target
    batch: Batch  # Each sequence has a row for its last token, and one for each draft.
    tokens: Tensor  # [sequences]: those last tokens
    origins: Tensor  # [sequences]: their rows in the last draw, or `Limits.sequences` for one that it did not draw

    @property
    def count(self) -> int:
        """The drafts that are wanted for each sequence."""
        return self.batch.sequences.width - 1

    def lengths(self, row: int) -> Tensor:
        """[sequences]: their positions up to and with that one of their rows."""
        return self.batch.sequences.lengths - (self.count - row)

    def only(self, row: int) -> Batch:
        """The step with only that one of each sequence's rows."""
        batch, count = self.batch, len(self.tokens)
        own = slice(row, None, batch.sequences.width)
        starts = torch.arange(count + 1, dtype=torch.int32, device=self.tokens.device)
        sequences = Sequences(starts, self.lengths(row), starts.new_full((2,), count), batch.sequences.ticket, count)
        places = [each if each.pages is None else each._replace(slots=dense(each.slots[own])) for each in batch.places]
        return Batch(dense(batch.positions[:, own]), sequences, places=places, layer_tensors=batch.layer_tensors)


@dataclass(frozen=True)
class Fed:
    """A step that the model has run and drawn from."""

    target: Target
    batch: Batch
    tokens: Tensor  # [rows]
    following: Tensor  # [rows]: the token after each, which for a sequence's last row is the one just drawn
    last_rows: Tensor  # [sequences]: for each row of the draw, the step's row that it came from


class Drafter(nn.Module):
    """Guesses the next tokens. A wrong guess costs time, and never changes an answer.

    `propose` and `follow` are captured in CUDA graphs, so they must not read a tensor on the host.
    """

    #: The drafts for each step, where the settings do not say.
    usual_tokens: ClassVar[int] = 4
    #: Whether it comes from a checkpoint of its own, which `speculation.model` names.
    takes_model: ClassVar[bool] = False

    def __init__(self, source: Source) -> None:
        """Raises `ConfigError` if it does not fit the model. It takes no memory yet."""
        super().__init__()

    def load(self, source: Source, device: torch.device) -> None:
        """Read its weights."""

    def reserve(self, model: Model, limits: Limits) -> None:
        """Make what it keeps between steps, on the model's device. A sleeping runner moves its buffers to the host."""

    def prepare(self, requests: Sequence[Request], continued: bool) -> None:
        """On the host, before `propose`. `continued` says that the last draw came from a step with drafts.

        A request with a `pending_row` has tokens that the host has not seen yet.
        """

    def propose(self, step: Drafting) -> Tensor:
        """Token ids [sequences, step.count], negative where it has no guess."""
        raise NotImplementedError

    def follow(self, step: Fed) -> None:
        """For a drafter whose layers keep pages: fill those of the step's rows."""


def dense(tensor: Tensor) -> Tensor:
    """A copy. A view that is already contiguous may be unaligned, for which Triton would compile a kernel anew."""
    return tensor.clone(memory_format=torch.contiguous_format)
