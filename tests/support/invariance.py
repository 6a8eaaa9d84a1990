"""For tests of `batch_invariant`: a tensor core's sums for the interpreter, and a search for the first fault."""

import numpy as np
import torch

from model_executor.kernels.backend import Kernel
from model_executor.kernels.routing import Routes


def sum_as_tensor_cores_do(monkeypatch):
    """The interpreter leaves a product to BLAS, whose order follows the tile. A GPU adds 16 terms at a time."""
    from triton.runtime import interpreter

    def dot(self, a, b, d, *_):
        total, left, right = d.data, a.data.astype(np.float64), b.data.astype(np.float64)
        for first in range(0, left.shape[1], 16):
            total = (total + left[:, first : first + 16] @ right[first : first + 16]).astype(np.float32)
        return interpreter.TensorHandle(total, d.dtype.scalar)

    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", dot)


class Trace:
    """Compares what each kernel gives for each position of one sequence with what it gave the first time."""

    def __init__(self, worker, prompt_ids, monkeypatch):
        self._seen, self._faults, self._outputs = {}, [], None
        forward, call = worker.forward, Kernel.__call__

        def traced_call(kernel, *args, **kwargs):
            out = call(kernel, *args, **kwargs)
            if self._outputs is not None:
                self._outputs.append((kernel.triton.__name__, _rows(args[0] if out is None else out)))
            return out

        def traced_forward(chunks, *args, **kwargs):
            self._outputs, first = [], 0
            outputs = forward(chunks, *args, **kwargs)
            for chunk in chunks:
                ids = list(chunk.sequence.token_ids[: len(prompt_ids)])
                if ids == prompt_ids or (ids == prompt_ids[: len(ids)] and chunk.end <= len(ids)):
                    self._compare(chunk, first, len(outputs.hidden))
                first += chunk.end - chunk.start
            self._outputs = None
            return outputs

        monkeypatch.setattr(Kernel, "__call__", traced_call)
        monkeypatch.setattr(worker, "forward", traced_forward)

    def _compare(self, chunk, first, rows):
        here = f"positions {chunk.start} to {chunk.end} of a step of {rows} rows"
        for index, (name, values) in enumerate(self._outputs):
            for position in range(chunk.start, chunk.end):
                bits = values[first + position - chunk.start].tobytes()
                earlier, there = self._seen.setdefault((index, position), (bits, here))
                if bits != earlier:
                    fault = f"{name}, call {index} of the pass, differs at position {position}: {here}, against {there}"
                    self._faults.append((position, index, fault))

    def first_fault(self):
        assert self._seen
        return min(self._faults)[2] if self._faults else None


def _rows(out):
    parts = out[:2] if isinstance(out, Routes) else out if isinstance(out, list | tuple) else [out]
    return torch.cat([part.float().flatten(1) for part in parts], dim=1).cpu().numpy()
