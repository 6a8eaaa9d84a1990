"""The head and the sampler as a second graph, behind a decoding step's.

Between the two, the host collects the previous step's tokens, and so learns who draws next and with which options.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from model_executor.core.batch import StepShape
from model_executor.core.request import Request
from model_executor.kernels.sampling import GREEDY_ROW, draw
from model_executor.models import CausalLM, Model
from model_executor.worker.graphs import Graphs
from model_executor.worker.sampler import Draw, Sampler
from model_executor.worker.transfer import download, staged

_MOST_LOGITS_BYTES = 48 << 20  # The graphs keep that memory to themselves, within `memory.GRAPH_BYTES`.


class DrawGraphs:
    def __init__(self, model: Model, sampler: Sampler, most_rows: int) -> None:
        self._model, self._sampler = model, sampler
        table = model.embed_tokens.weight
        most_rows = min(most_rows, _MOST_LOGITS_BYTES // (model.config.vocab_size * table.itemsize))
        self._padding = np.tile(np.frombuffer(GREEDY_ROW, np.int32), (most_rows, 1))
        self.options = torch.empty(self._padding.shape, dtype=torch.int32, device=table.device)

    def suits(self, shape: StepShape) -> bool:
        """A model's own head may read a tensor on the host."""
        usual = isinstance(self._model, CausalLM) and self._model.has_usual_head()
        return usual and shape.decodes == shape.rows <= len(self.options) and not shape.adapted

    def capture(self, graphs: Graphs, shape: StepShape, logits: Callable[[], Tensor]) -> None:
        """`logits` gives those of the rows that the graph of this shape has left."""
        options = self._send(self._padding[: shape.rows])
        is_first = not any(key[0] == "draw" for key in graphs.captured if isinstance(key, tuple))

        def run() -> Tensor:
            if is_first:  # The pool keeps this block for all of them. If they came smallest first, each would add one.
                self._model.embed_tokens.weight.new_empty(len(self.options), self._model.config.vocab_size)
            return draw(logits(), options, self._sampler.tables)

        graphs.capture(("draw", shape), run)

    def draw(self, graphs: Graphs, shape: StepShape | None, requests: Sequence[Request]) -> Draw | None:
        """For the step's leading rows. None if it has no such graph, or if a request needs its logits."""
        if shape is None or ("draw", shape) not in graphs.captured:
            return None
        options = self._sampler.options_alone(requests)
        if options is None:
            return None
        self._send(np.concatenate([options, self._padding[len(options) : shape.rows]]))
        tokens = graphs.replay(("draw", shape))[: len(requests)]
        return Draw(requests, tokens, download(tokens), [], {})

    def _send(self, options: np.ndarray) -> Tensor:
        return self.options[: len(options)].copy_(staged(options, self.options.device), non_blocking=True)
