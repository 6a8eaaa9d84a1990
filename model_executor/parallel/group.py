"""A runner's own process groups. They are objects, not torch's default group, so runners can share a process."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

FOREVER = timedelta(days=365)
PATIENCE = timedelta(hours=1)  # for the ranks to start and to load, which a slow disk decides
_ABORT_SECONDS = 5
_NCCL_VARIABLES = {
    "NCCL_RAS_ENABLE": "0",  # NCCL's diagnostics would listen on a fixed port.
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",  # torch's own handling would end the process.
}


class BrokenLinkError(Exception):
    """Another rank did not take its part in a collective."""


class Group:
    """Tensors go over NCCL on GPUs and gloo on CPUs. What the hosts tell each other always goes over gloo."""

    def __init__(self, rank: int, size: int, device: torch.device, seconds: int) -> None:
        self.rank, self.size, self.device, self.timeout = rank, size, device, timedelta(seconds=seconds)
        #: Whether collectives may take as long as compiling does. The pulse finds a lost rank all the same, and ends
        #: the followers, so they are always patient.
        self.patient = True
        self._data: Any = None
        self._variables: dict[str, str] = {}

    def connect(self, store: dist.Store, loopback: bool) -> None:
        self._control, self._pulse = (self._gloo(store, name, loopback) for name in ("control", "pulse"))
        if self.device.type != "cuda":
            self._data = self._control
            return
        self._variables = _NCCL_VARIABLES | ({"NCCL_SOCKET_IFNAME": "lo"} if loopback else {})
        options = dist.ProcessGroupNCCL.Options()
        options._timeout = PATIENCE
        with _environment(self._variables):  # torch reads its own here.
            self._data = dist.ProcessGroupNCCL(dist.PrefixStore("data", store), self.rank, self.size, options)

    def open(self) -> None:
        """The first collective, at which NCCL reads its variables, connects, and takes its memory."""
        with _environment(self._variables):
            self.add_up(torch.zeros(1, device=self.device))

    def _gloo(self, store: dist.Store, name: str, loopback: bool) -> Any:
        gloo: Any = dist.ProcessGroupGloo
        options = self.timeout
        if loopback:
            options = gloo._Options()
            options._devices, options._timeout = [gloo.create_device(hostname="127.0.0.1")], self.timeout  # type: ignore[attr-defined]
        return gloo(dist.PrefixStore(name, store), self.rank, self.size, options)

    def add_up(self, tensor: Tensor) -> None:
        self._run(self._data.allreduce, dist.AllreduceOptions(), [tensor])

    def broadcast(self, tensor: Tensor) -> None:
        """From rank 0."""
        self._run(self._data.broadcast, dist.BroadcastOptions(), [tensor])

    def gather(self, tensor: Tensor) -> list[Tensor]:
        parts = list(tensor.new_empty(self.size, *tensor.shape))
        self._run(self._data.allgather, dist.distributed_c10d.AllgatherOptions(), [parts], [tensor])
        return parts

    def announce(self, message: Tensor) -> None:
        """From rank 0's host to the others, which wait for as long as it is idle."""
        self._run(self._control.broadcast, dist.BroadcastOptions(), [message], timeout=FOREVER if self.rank else None)

    def pulse(self, beat: Tensor, peer: int, *, send: bool) -> None:
        """A follower waits for longer, since rank 0 may be waiting for another."""
        work = (self._pulse.send if send else self._pulse.recv)([beat], peer, 0)
        work.wait(self.timeout * (2 if self.rank else 1))

    def abort(self) -> None:
        """Ends NCCL kernels that wait for a lost rank. NCCL itself then waits until no CUDA graph refers to it."""
        if self.device.type == "cuda" and self._data is not None:
            thread = threading.Thread(target=self._data.abort, daemon=True)
            thread.start()
            thread.join(_ABORT_SECONDS)

    def _run(
        self, collective: Callable[..., Any], options: Any, *tensors: Any, timeout: timedelta | None = None
    ) -> None:
        # A synchronous NCCL call is a kernel on the current stream: the host does not wait, and a graph captures it.
        options.asyncOp = False
        options.timeout = timeout or (PATIENCE if self.patient else self.timeout)
        try:
            if (work := collective(*tensors, options)) is not None:
                work.wait()
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise BrokenLinkError(str(error)) from None


@contextmanager
def _environment(defaults: Mapping[str, str]) -> Iterator[None]:
    """Sets, for the block only, those variables that the caller has not."""
    added = {name: value for name, value in defaults.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)
